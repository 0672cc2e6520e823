"""The names of queues that no app declares. RabbitMQ cannot list queues, so workers note these.

Each name is a message in a classic queue. A reader takes them all, and puts them back.
"""

from collections.abc import Collection

from aqworker.drivers.amqp.listing.reader import reading
from aqworker.drivers.amqp.publishing.confirms import ConfirmingPublisher
from aqworker.drivers.amqp.topology import Destination, Namespace, Publication
from aqworker.drivers.amqp.topology.namespace import CLASSIC
from aqworker.errors import raise_first

_MOST = 1000


class QueueNames:
    def __init__(self, namespace: Namespace, publisher: ConfirmingPublisher) -> None:
        self._namespace, self._publisher = namespace, publisher
        self._queue = namespace.names.queue_names
        self._last_read: list[str] = []

    async def add(self, names: Collection[str]) -> None:
        namespace, to = self._namespace, Destination(self._queue, "declared")
        is_up = await namespace.declare_if_missing(self._queue, CLASSIC | {"x-max-length": _MOST})
        if is_up and (new := set(names) - await self.read()):
            batch = [Publication(to, name.encode()) for name in new]
            raise_first(await self._publisher.send(batch))

    async def read(self) -> set[str]:
        """A name is only ever added, so the same count means the same names."""
        namespace = self._namespace
        if (count := await namespace.count_ready(self._queue)) is None:
            return set()
        if count != len(self._last_read) or count in (0, _MOST):  # 0 while another is reading
            async with namespace.read_lock(self._queue), reading(namespace, self._queue) as reader:
                reader.expect_small()
                names, count = list[str](), await reader.count()
                while len(names) < count and (taken := await reader.take(count - len(names))):
                    names += [each.body.decode(errors="replace") for each in taken]
                await reader.rewind()
            self._last_read = names
        return set(self._last_read)
