"""The shapes of replies. They are Celery's, less the keys that mean nothing here."""

from typing import Any, Generic, NotRequired, TypedDict, TypeVar

from aqworker.formats import previews
from aqworker.formats.message import Message

T = TypeVar("T")

MAY_STILL_OBEY = "The command may still take effect: a blocked worker obeys it when it wakes."
"""What to tell a person when a worker has not answered a command."""


class Replies(list[dict[str, T]], Generic[T]):
    """The replies to a control command: a list with one `{node: reply}` for each worker."""

    missing: list[str]
    """The workers that did not reply, of those that were named or are known to be alive."""
    is_complete: bool = False
    """Whether every addressed worker replied. If not, the others may still obey the command."""
    not_terminated: str | None = None
    """Why a job may still be running after a request to terminate it, or else None."""


class NodeReplies(dict[str, T], Generic[T]):
    """The replies to an inspect command: a dict by node name.

    If the command raised in a worker, that worker's reply is `{"error": text}`.
    """

    missing: list[str]
    """The workers that did not reply, of those that were named or are known to be alive."""


class Acknowledgement(TypedDict, total=False):
    """A worker's reply to a control command. It has either `ok` or `error`."""

    ok: str
    """What the worker did."""
    error: str
    """Why the command failed."""


class DeliveryInfo(TypedDict):
    """How a task reached its worker."""

    routing_key: str
    """The name of the queue."""
    priority: int
    """The job's priority. A higher one runs first, and the default is 0."""
    redelivered: bool
    """Whether an earlier worker took the message and was lost before it acknowledged it."""


class RequestInfo(TypedDict):
    """A job that is running, prefetched or delayed, as inspect commands describe it."""

    id: str
    """The job's id."""
    name: str
    """The task's name."""
    type: str
    """The task's name again, as in Celery's replies."""
    args: list[Any]
    """The first 20 positional arguments, each cut at 500 bytes. Secret ones are hidden."""
    kwargs: dict[str, Any]
    """The first 20 keyword arguments, cut and hidden in the same way."""
    hostname: str
    """The worker's node name."""
    time_start: float | None
    """When the attempt started, in Unix seconds. None if it has not started."""
    acknowledged: bool
    """Whether the broker has it marked as started, which happens only with `acks_late=False`."""
    worker_pid: int | None
    """The id of the process that runs it. None if it has not started."""
    delivery_info: DeliveryInfo
    """Its queue and priority, and whether it is a redelivery."""


def describe_request(message: Message, queue: str, node: str) -> RequestInfo:
    """Describe a task that has not started."""
    args, kwargs = previews.arguments(message)
    return {
        "id": message.id,
        "name": message.task,
        "type": message.task,
        "args": args,
        "kwargs": kwargs,
        "hostname": node,
        "time_start": None,
        "acknowledged": False,
        "worker_pid": None,
        "delivery_info": {"routing_key": queue, "priority": message.priority, "redelivered": False},
    }


class ScheduledInfo(TypedDict):
    """A delayed task, as `Inspect.scheduled` lists it."""

    eta: str | None
    """When it is due, in ISO 8601, or None if that is not known."""
    priority: int
    """The job's priority. A higher one runs first, and the default is 0."""
    request: RequestInfo
    """The job's id, task and arguments."""


class ExchangeInfo(TypedDict):
    """A RabbitMQ exchange that a queue is bound to."""

    name: str
    """The exchange's name."""
    type: str
    """The exchange's type, such as `direct` or `topic`."""


class QueueInfo(TypedDict):
    """A queue that a worker consumes, as `Inspect.active_queues` lists it."""

    name: str
    """The queue's name."""
    routing_key: str
    """The key that binds the queue to `exchange`. With no exchange, the queue's name."""
    durable: bool
    """Always true."""
    exchange: NotRequired[ExchangeInfo]
    """Present only if `Control.add_consumer` has bound the queue to an exchange."""
    paused: NotRequired[bool]
    """Present, and true, only while the queue is paused."""


class ClockInfo(TypedDict):
    """A worker's reply to `Inspect.clock`."""

    clock: int
    """The worker's Lamport clock: a counter that puts events and replies in order."""


class BrokerInfo(TypedDict):
    """The broker that a worker uses. If its URL lists several servers, this is the first."""

    transport: str
    """`redis`, `amqp`, `postgres` or `sqlite`."""
    hostname: str
    """The server's host, or the path of the SQLite file or Unix socket."""
    port: int | None
    """The server's port, if there is one."""
    userid: str | None
    """The user name in the URL, if there is one."""
    virtual_host: str | None
    """The URL's path: RabbitMQ's virtual host, Redis's database number or PostgreSQL's database."""
    ssl: bool
    """Whether the connection uses TLS."""
    connect_timeout: float
    """The setting `broker_connection_timeout`, in seconds."""
    uri_prefix: None
    """Always None. Celery's replies have this key."""


PoolInfo = TypedDict(
    "PoolInfo",
    {
        "implementation": str,
        "max-concurrency": int,
        "processes": list[int],
        "max-tasks-per-child": int | str,
        "timeouts": list[float],
    },
)
"""A worker's pool, as a dict.

`implementation` names the kind of pool, `max-concurrency` is its size, and `processes` lists its
process ids. `max-tasks-per-child` is `"N/A"` if there is no such limit. `timeouts` has the worker's
default soft and hard time limits in seconds, with 0 for none.
"""


class AutoscalerInfo(TypedDict):
    """The state of a worker's autoscaler."""

    max: int
    """The largest size that the pool may have."""
    min: int
    """The smallest size that the pool may have."""
    current: int
    """The pool's size now."""
    qty: int
    """The demand: how many tasks are running in the pool or waiting for it in this worker."""


class CoroutineInfo(TypedDict):
    """A worker's slots for coroutines and thread tasks."""

    max: int
    """How many slots there are."""
    active: int
    """How many slots are in use."""
    suspended: int
    """How many coroutines have given up their slots to wait for other jobs."""


class Stats(TypedDict):
    """A worker's reply to `Inspect.stats`."""

    total: dict[str, int]
    """How many times the worker has started each task, by the task's name."""
    pid: int
    """The id of the worker's main process."""
    uptime: int
    """The seconds since the worker started."""
    clock: str
    """The worker's logical clock, as text."""
    prefetch_count: int
    """How many tasks the worker may hold at once, running ones included."""
    broker: BrokerInfo
    """The broker that the worker uses."""
    pool: PoolInfo
    """The pool that runs plain functions."""
    autoscaler: NotRequired[AutoscalerInfo]
    """Present only while autoscaling is on."""
    rusage: dict[str, float]
    """The main process's `resource.getrusage()`, with no `ru_` before the names."""
    coroutines: CoroutineInfo
    """How many coroutines may run at once, and how many do."""
    loop_lag: float
    """How many seconds late the event loop was at its last check."""


class TaskLimits(TypedDict):
    hidden: bool
    rate_limit: str | None
    soft_time_limit: float | None
    time_limit: float | None


class Shutdown(TypedDict):
    elapsed: float
    left: float | None
    """For how many more seconds running tasks may finish. None if there is no limit."""


class QueueLoad(TypedDict):
    """One worker's tasks from one queue."""

    running: int
    prefetched: int
    """Those that it holds and has not started, apart from the throttled."""
    throttled: int
    """Those that it holds until their turns under a `rate_limit`."""
    deferred: int
    """Those that it has sent back to the broker for that reason, and which are not due again."""
    oldest_age: float
    """The longest that any of those which have not started has been due, in seconds."""


class Overview(TypedDict):
    """What a worker tells the monitors."""

    id: str
    hostname: str
    stats: Stats
    queues: list[str]
    paused: NotRequired[list[str]]
    """Those of its queues that are paused. A worker from before pauses does not say."""
    has_pool: bool
    slots: dict[str, list[int]]
    """How many of each kind are busy, and how many there are."""
    tasks: dict[str, TaskLimits]
    active: list[dict[str, Any]]
    """An event for each of the tasks that have run the longest."""
    running: int
    reserved: int
    held: list[str]
    """The id of every task that is running or reserved."""
    by_queue: NotRequired[dict[str, QueueLoad]]
    shutdown: NotRequired[Shutdown | None]
