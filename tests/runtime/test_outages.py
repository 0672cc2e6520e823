from aqworker.errors import BrokerUnavailable
from aqworker.runtime.outages import Outages


async def test_an_outage_that_ends_between_the_probe_and_the_retry_is_over():
    tries = []

    async def probe():
        raise BrokerUnavailable("still down")

    async def operation():
        tries.append(outages.problem)
        if len(tries) == 1:
            raise BrokerUnavailable("down")
        return "done"

    outages = Outages(lambda _: True, probe)
    assert await outages.retry_until_available(operation) == "done"
    assert tries == [None, "down"]
    assert outages.problem is None
