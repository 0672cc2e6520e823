"""How a worker and its child agree on which of the requests that were sent ahead get to run."""

import os


class Tickets:
    """A pipe that holds a byte for each request that has been sent ahead and has not started.

    The child takes a ticket before it starts such a request, and the worker takes all the rest to
    recall them. The kernel gives each byte to one reader, so neither has to wait for the other,
    and the count is right even after the child has been killed.
    """

    def __init__(self) -> None:
        self.reader, self._writer = os.pipe()
        os.set_blocking(self.reader, False)

    def issue(self, count: int) -> None:
        os.write(self._writer, bytes(count))

    def withdraw(self) -> int:
        """Take every ticket that is left, and return how many those were."""
        return take(self.reader, 2**16)

    def close(self) -> None:
        os.close(self.reader)
        os.close(self._writer)


def take(reader: int, most: int) -> int:
    try:
        return len(os.read(reader, most))
    except BlockingIOError:
        return 0
