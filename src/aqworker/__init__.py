"""An asyncio-native task queue for Redis Streams, RabbitMQ and SQLite."""

from aqworker.app import App
from aqworker.calls import Call, CallOptions
from aqworker.context import CurrentJob, current_job
from aqworker.dead_letters import DeadLetter
from aqworker.errors import (
    AqworkerError,
    BrokerUnavailable,
    DeadLetterNotFound,
    EnqueueFailed,
    ImproperlyConfigured,
    InvalidArgument,
    JobExists,
    PayloadTooLarge,
    Reject,
    ResultUnavailable,
    RetryLater,
    SoftTimeLimitExceeded,
    TaskFailed,
    TaskRevoked,
    TimeLimitExceeded,
)
from aqworker.jobs import Job, JobStatus
from aqworker.queues import QueueStats
from aqworker.records import DeathReason, Failure, JobState, Progress
from aqworker.retry import Retry
from aqworker.settings import Settings
from aqworker.tasks import AsyncTask, Sender, SyncTask, Task, TaskOptions

__all__ = [
    "App",
    "AqworkerError",
    "AsyncTask",
    "BrokerUnavailable",
    "Call",
    "CallOptions",
    "CurrentJob",
    "DeadLetter",
    "DeadLetterNotFound",
    "DeathReason",
    "EnqueueFailed",
    "Failure",
    "ImproperlyConfigured",
    "InvalidArgument",
    "Job",
    "JobExists",
    "JobState",
    "JobStatus",
    "PayloadTooLarge",
    "Progress",
    "QueueStats",
    "Reject",
    "ResultUnavailable",
    "Retry",
    "RetryLater",
    "Sender",
    "Settings",
    "SoftTimeLimitExceeded",
    "SyncTask",
    "Task",
    "TaskFailed",
    "TaskOptions",
    "TaskRevoked",
    "TimeLimitExceeded",
    "current_job",
]
