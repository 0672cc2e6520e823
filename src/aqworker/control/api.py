"""`app.control` and `app.control.inspect()`."""

import contextlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from aqworker.client import Client
from aqworker.config import names, units
from aqworker.control import revoking, terminating
from aqworker.control.caller import Audience, Callback, Caller
from aqworker.control.poll import Answers
from aqworker.control.scheduled import list_scheduled
from aqworker.control.shapes import (
    Acknowledgement,
    ClockInfo,
    NodeReplies,
    QueueInfo,
    Replies,
    RequestInfo,
    ScheduledInfo,
    Stats,
)
from aqworker.errors import InvalidArgument, read

Acknowledgements = Replies[Acknowledgement]
"""What a control command returns: one `{node: {"ok": text}}` or error for each worker."""


class _PingOptions(TypedDict, total=False):
    reply: bool
    """Whether to wait for the workers' replies. Without it, the returned list is empty."""
    timeout: units.Duration
    """The longest time to wait for replies. The default is 1 second."""
    limit: int | None
    """Stop waiting once this many workers have replied."""
    pattern: str | None
    """Address only the workers whose node names match this glob, such as `web*@*`."""
    callback: Callback | None
    """Called with each `{node: reply}` as it arrives. It implies `reply=True`."""


class BroadcastOptions(_PingOptions, total=False):
    """The keywords that choose which workers get a control command, and how to wait for them."""

    destination: str | Iterable[str] | None
    """Address only the workers with these full node names. An empty list addresses nobody."""


@dataclass(eq=False, repr=False)
class Control:
    """Sends commands to running workers. Use it as `app.control`.

    A command reaches every worker with the same broker and namespace, whatever its app's name. The
    keywords in `BroadcastOptions` narrow that down. Most methods return at once with an empty list:
    pass `reply=True` to learn whether the command worked. A change to a worker's limits, queues or
    pool lasts until that worker restarts.
    """

    _client: Client
    _queue_names: Callable[[], Awaitable[list[str]]]
    _purge: Callable[..., Awaitable[int]]

    async def broadcast(
        self,
        command: str,
        arguments: Mapping[str, object] | None = None,
        destination: str | Iterable[str] | None = None,
        reply: bool = False,
        timeout: units.Duration = 1.0,
        limit: int | None = None,
        pattern: str | None = None,
        callback: Callback | None = None,
    ) -> Replies[Any]:
        """Send any command by name, such as one declared with `App.control_command`.

        It goes to all workers, unless `destination` names some or `pattern` is a glob of their node
        names. With `reply` or a `callback`, wait until every addressed worker has replied, `limit`
        workers have, or `timeout` has passed. `callback` gets each `{node: reply}` as it arrives. A
        worker that stays silent is listed in the result's `missing`.
        """
        to = Audience.checked(destination, pattern, timeout, limit, callback)
        wait = reply or callback is not None
        answers = await _send(self._client, command, arguments or {}, to, wait)
        replies = Replies({node: body} for node, body in answers.replies.items() if wait)
        replies.missing, replies.not_terminated = answers.missing, answers.not_terminated
        replies.is_complete = answers.from_addressed and not answers.missing
        return replies

    def inspect(
        self,
        destination: str | Iterable[str] | None = None,
        timeout: units.Duration = 1.0,
        limit: int | None = None,
        pattern: str | None = None,
    ) -> "Inspect":
        """Choose which workers to question, as in `await app.control.inspect().active()`.

        The parameters mean the same as in `broadcast`. Nothing is sent until you call one of the
        result's methods.
        """
        return Inspect(self._client, Audience.checked(destination, pattern, timeout, limit))

    async def ping(
        self, destination: str | Iterable[str] | None = None, **options: Unpack[_PingOptions]
    ) -> Acknowledgements:
        """Wait for `{node: {"ok": "pong"}}` from each worker, with or without `reply=True`."""
        options["reply"] = True
        return await self.broadcast("ping", destination=destination, **options)

    async def revoke(
        self,
        task_id: str | Sequence[str],
        terminate: bool = False,
        signal: str | int = "SIGTERM",
        **options: Unpack[BroadcastOptions],
    ) -> Acknowledgements:
        """Keep the jobs with these ids from starting or retrying.

        A job that is already running goes on, unless `terminate` is true: see `terminate`. With no
        `destination` or `pattern` the revocation is stored, so it also holds for workers that start
        later.
        """
        arguments = {"task_id": task_id, "terminate": terminate, "signal": signal}
        return await self.broadcast("revoke", arguments, **options)

    async def terminate(
        self,
        task_id: str | Sequence[str],
        signal: str | int = "SIGTERM",
        **options: Unpack[BroadcastOptions],
    ) -> Acknowledgements:
        """Revoke the jobs with these ids, and stop any of them that is running.

        A coroutine is cancelled. A pool process gets `signal`, and SIGKILL 5 seconds later. A
        thread cannot be stopped. If a job may still be running, the result's `not_terminated` says
        why.
        """
        return await self.broadcast("terminate", {"task_id": task_id, "signal": signal}, **options)

    async def revoke_by_stamped_headers(
        self,
        headers: revoking.Headers,
        terminate: bool = False,
        signal: str | int = "SIGTERM",
        **options: Unpack[BroadcastOptions],
    ) -> Acknowledgements:
        """Revoke jobs by their stamps, such as `{"customer": [7, 8]}`.

        A job matches if it has any of these stamps with any of the given values, compared as text.
        Jobs that are enqueued later match too, until `worker_revoke_expires` has passed.
        `terminate` and `signal` are as in `revoke`.
        """
        arguments = {"headers": headers, "terminate": terminate, "signal": signal}
        return await self.broadcast("revoke_by_stamped_headers", arguments, **options)

    async def rate_limit(
        self, task_name: str, rate_limit: str | float | None, **options: Unpack[BroadcastOptions]
    ) -> Acknowledgements:
        """Set how often each worker may start a task.

        Give a rate such as `"200/m"`, or a number of starts a second. 0 or None removes the limit.
        """
        arguments = {"task_name": task_name, "rate_limit": rate_limit}
        return await self.broadcast("rate_limit", arguments, **options)

    async def time_limit(
        self,
        task_name: str,
        soft: units.Duration | None = None,
        hard: units.Duration | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> Acknowledgements:
        """Replace both time limits of a task, for attempts that start from now on.

        A limit that is left out, or is 0, is removed.
        """
        arguments = {"task_name": task_name, "soft": soft, "hard": hard}
        return await self.broadcast("time_limit", arguments, **options)

    async def add_consumer(
        self,
        queue: str,
        exchange: str | None = None,
        exchange_type: str = "direct",
        routing_key: str | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> Acknowledgements:
        """Have workers start taking tasks from a queue.

        On RabbitMQ, `exchange` also binds the queue to that exchange. The binding's `routing_key`
        defaults to the queue's name.
        """
        binding = {"exchange": exchange, "exchange_type": exchange_type, "routing_key": routing_key}
        return await self.broadcast("add_consumer", {"queue": queue, **binding}, **options)

    async def cancel_consumer(
        self, queue: str, **options: Unpack[BroadcastOptions]
    ) -> Acknowledgements:
        """Have workers stop taking tasks from a queue.

        Prefetched tasks go back to the queue, and running tasks finish. A worker that starts later
        takes from the queue again: to keep every worker from it, use `app.queues.pause`.
        """
        return await self.broadcast("cancel_consumer", {"queue": queue}, **options)

    async def pool_grow(self, n: int = 1, **options: Unpack[BroadcastOptions]) -> Acknowledgements:
        """Add `n` processes to each worker's pool. The prefetch grows with the pool."""
        return await self.broadcast("pool_grow", {"n": n}, **options)

    async def pool_shrink(
        self, n: int = 1, **options: Unpack[BroadcastOptions]
    ) -> Acknowledgements:
        """Remove `n` processes from each worker's pool. A busy process finishes its task first."""
        return await self.broadcast("pool_shrink", {"n": n}, **options)

    async def resize(
        self,
        *,
        pool: int | None = None,
        coroutines: int | None = None,
        **options: Unpack[BroadcastOptions],
    ) -> Acknowledgements:
        """Set each worker's pool size, its number of coroutine slots, or both.

        The prefetch follows, and no running task is stopped. A worker refuses a size that its
        autoscaler is in charge of: call `autoscale_off` first.
        """
        if pool is None and coroutines is None:
            raise InvalidArgument("give a size for pool, for coroutines, or for both")
        sizes = {"pool": pool, "coroutines": coroutines}
        given = {name: read(name, units.count, n) for name, n in sizes.items() if n is not None}
        return await self.broadcast("resize", given, **options)

    async def autoscale(
        self, max: int, min: int, **options: Unpack[BroadcastOptions]
    ) -> Acknowledgements:
        """Turn autoscaling on, or change its bounds: the pool has `min` to `max` processes."""
        return await self.broadcast("autoscale", {"max": max, "min": min}, **options)

    async def autoscale_off(self, **options: Unpack[BroadcastOptions]) -> Acknowledgements:
        """Turn autoscaling off. Each pool keeps its present size, or 1 if that is 0."""
        return await self.broadcast("autoscale_off", **options)

    async def pool_restart(
        self,
        modules: Sequence[str] | None = None,
        reload: bool = False,
        **options: Unpack[BroadcastOptions],
    ) -> Acknowledgements:
        """Import `modules`, and replace each pool process once it has finished its task.

        `modules` defaults to the tasks' own. With `reload`, the worker also reloads modules that it
        has already imported, which is the only way for coroutine tasks to get new code. The worker
        needs the setting `worker_pool_restarts`.
        """
        return await self.broadcast(
            "pool_restart", {"modules": modules, "reload": reload}, **options
        )

    async def enable_events(self, **options: Unpack[BroadcastOptions]) -> Acknowledgements:
        """Have workers send task events."""
        return await self.broadcast("enable_events", **options)

    async def disable_events(self, **options: Unpack[BroadcastOptions]) -> Acknowledgements:
        """Have workers stop sending task events, except while a monitor is watching."""
        return await self.broadcast("disable_events", **options)

    async def heartbeat(self, **options: Unpack[BroadcastOptions]) -> Acknowledgements:
        """Have workers send a heartbeat event now."""
        return await self.broadcast("heartbeat", **options)

    async def shutdown(self, **options: Unpack[BroadcastOptions]) -> Acknowledgements:
        """Start a warm shutdown: workers give prefetched tasks back, and finish running ones."""
        return await self.broadcast("shutdown", **options)

    async def purge(self) -> int:
        """Remove all waiting and delayed tasks, and return how many there were.

        This covers the queues in `app.queues.names()`, and any other that a live worker consumes.
        """
        replies = await self.inspect().active_queues()
        consumed = [
            queue["name"] for each in replies.values() if isinstance(each, list) for queue in each
        ]
        return await self._purge(*await self._queue_names(), *consumed)


class Inspect:
    """Asks workers about their state. Get one from `app.control.inspect()`.

    Each method waits for the replies, and returns them as a dict by node name.
    """

    def __init__(self, client: Client, to: Audience) -> None:
        self._client = client
        self._to = to

    async def ask(self, command: str, /, **arguments: object) -> NodeReplies[Any]:
        """Send any inspect command by name, such as one declared with `App.inspect_command`."""
        answers = await _send(self._client, command, arguments, self._to, wait=True)
        replies = NodeReplies(answers.replies)
        replies.missing = answers.missing
        return replies

    async def active(self) -> NodeReplies[list[RequestInfo]]:
        """List the tasks that each worker is running."""
        return await self.ask("active")

    async def reserved(self) -> NodeReplies[list[RequestInfo]]:
        """List the tasks that each worker has prefetched and not yet started."""
        return await self.ask("reserved")

    async def scheduled(self) -> NodeReplies[list[ScheduledInfo]]:
        """List up to 1,000 delayed tasks.

        Delayed tasks wait in the broker and not in a worker. Each is listed once, under one of the
        workers that consume its queue.
        """
        return await self.ask("scheduled")

    async def revoked(self) -> NodeReplies[list[str]]:
        """List the job ids that each worker knows to be revoked."""
        return await self.ask("revoked")

    async def registered(self, *attributes: str) -> NodeReplies[list[str]]:
        """List the names of the tasks that each worker has, as in `"shop.bill [rate_limit=5/s]"`.

        `attributes` names the task options to show in the brackets. The default is `rate_limit`.
        """
        return await self.ask("registered", attributes=list(attributes))

    async def active_queues(self) -> NodeReplies[list[QueueInfo]]:
        """List the queues that each worker consumes."""
        return await self.ask("active_queues")

    async def query_task(self, *ids: str) -> NodeReplies[dict[str, tuple[str, RequestInfo]]]:
        """Find jobs by id among those that each worker holds.

        A reply maps each id that was found to `[state, request]`. The state is `"active"` or
        `"reserved"`.
        """
        return await self.ask("query_task", ids=list(ids))

    async def stats(self) -> NodeReplies[Stats]:
        """Return each worker's task counts, pool, broker and resource usage."""
        return await self.ask("stats")

    async def ping(self) -> NodeReplies[Acknowledgement]:
        """Return `{"ok": "pong"}` for each worker that answers."""
        return await self.ask("ping")

    async def clock(self) -> NodeReplies[ClockInfo]:
        """Return each worker's logical clock."""
        return await self.ask("clock")

    async def conf(self) -> NodeReplies[dict[str, Any]]:
        """Return each worker's settings, with passwords masked."""
        return await self.ask("conf")

    async def report(self) -> NodeReplies[Acknowledgement]:
        """Return each worker's versions and settings as `{"ok": text}`, for a bug report."""
        return await self.ask("report")


async def _send(
    client: Client, command: str, arguments: Mapping[str, object], to: Audience, wait: bool
) -> Answers:
    """Send a command. A few also have work for the caller, whichever way they are sent."""
    command = read("command", names.name, command)
    if not isinstance(arguments, Mapping) or not all(isinstance(key, str) for key in arguments):
        raise InvalidArgument("arguments must be a dict whose keys are str")
    if command == "scheduled":
        return await list_scheduled(client, to)
    if command in revoking.COMMANDS:
        answers = await revoking.revoke(client, command, arguments, to, wait)
        if command == "terminate" or arguments.get("terminate"):
            with contextlib.suppress(InvalidArgument):  # the workers have replied with that error
                ids = (
                    None if "headers" in arguments else revoking.read_ids(arguments.get("task_id"))
                )
                answers.not_terminated = await terminating.why_unconfirmed(client, ids, answers)
        return answers
    if wait:
        return await Caller.of(client).ask(command, arguments, to)
    await Caller.of(client).tell(command, arguments, to)
    return Answers()
