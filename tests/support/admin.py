from tests.support.waiting import until

PATIENT = {"reply": True, "timeout": 20}
"""Calls return as soon as all have answered, so a long timeout costs nothing."""


class Admin:
    """Shorthand for a test that has one worker."""

    def __init__(self, control):
        self.control = control
        self.inspect = control.inspect(timeout=20)

    async def tell(self, method, *args, **kwargs):
        ((reply,),) = [
            each.values()
            for each in await getattr(self.control, method)(*args, **kwargs, **PATIENT)
        ]
        return reply

    async def ask(self, method, *args):
        (reply,) = (await getattr(self.inspect, method)(*args)).values()
        return reply

    async def until_reserved(self, count):
        async def reached():
            return len(await self.ask("reserved")) == count

        await until(reached)

    async def until_children(self, count, other_than=()):
        async def reached():
            pids = (await self.ask("stats"))["pool"]["processes"]
            return [pids] if len(pids) == count and not set(pids) & set(other_than) else None

        return (await until(reached))[0]
