"""An asyncio-native task queue for Redis Streams, RabbitMQ, PostgreSQL and SQLite."""

import typing

from aqworker.app import App as App
from aqworker.calls import Call as Call
from aqworker.calls import Chain as Chain
from aqworker.calls import Group as Group
from aqworker.calls import Work as Work
from aqworker.calls import group as group
from aqworker.client.options import CallOptions as CallOptions
from aqworker.config.routes import Queue as Queue
from aqworker.config.settings import Settings as Settings
from aqworker.context import CurrentJob as CurrentJob
from aqworker.context import current_job as current_job
from aqworker.control import Control as Control
from aqworker.control import Inspect as Inspect
from aqworker.control.commands import WorkerHandle as WorkerHandle
from aqworker.control.shapes import Acknowledgement as Acknowledgement
from aqworker.control.shapes import NodeReplies as NodeReplies
from aqworker.control.shapes import QueueInfo as QueueInfo
from aqworker.control.shapes import Replies as Replies
from aqworker.control.shapes import RequestInfo as RequestInfo
from aqworker.control.shapes import ScheduledInfo as ScheduledInfo
from aqworker.control.shapes import Stats as Stats
from aqworker.dead_letters import DeadLetter as DeadLetter
from aqworker.errors import AqworkerError as AqworkerError
from aqworker.errors import BrokerUnavailable as BrokerUnavailable
from aqworker.errors import DeadLetterNotFound as DeadLetterNotFound
from aqworker.errors import EnqueueFailed as EnqueueFailed
from aqworker.errors import ImproperlyConfigured as ImproperlyConfigured
from aqworker.errors import InvalidArgument as InvalidArgument
from aqworker.errors import JobExists as JobExists
from aqworker.errors import NotTerminated as NotTerminated
from aqworker.errors import PayloadTooLarge as PayloadTooLarge
from aqworker.errors import Reject as Reject
from aqworker.errors import ResultUnavailable as ResultUnavailable
from aqworker.errors import RetryLater as RetryLater
from aqworker.errors import SoftTimeLimitExceeded as SoftTimeLimitExceeded
from aqworker.errors import TaskFailed as TaskFailed
from aqworker.errors import TaskRevoked as TaskRevoked
from aqworker.errors import TimeLimitExceeded as TimeLimitExceeded
from aqworker.errors import WouldDeadlock as WouldDeadlock
from aqworker.events import Camera as Camera
from aqworker.events import State as State
from aqworker.events import Subscription as Subscription
from aqworker.events import TaskState as TaskState
from aqworker.events import WorkerState as WorkerState
from aqworker.flow_control.limit import Limit as Limit
from aqworker.formats.codec import register_codec as register_codec
from aqworker.formats.records import DeathReason as DeathReason
from aqworker.formats.records import Failure as Failure
from aqworker.formats.records import JobState as JobState
from aqworker.formats.records import Progress as Progress
from aqworker.jobs import GroupJob as GroupJob
from aqworker.jobs import Job as Job
from aqworker.jobs import JobStatus as JobStatus
from aqworker.middleware import Enqueueing as Enqueueing
from aqworker.middleware import Middleware as Middleware
from aqworker.middleware import NewJob as NewJob
from aqworker.queues import QueueStats as QueueStats
from aqworker.registry import TaskSet as TaskSet
from aqworker.resources import Resource as Resource
from aqworker.retry import Retry as Retry
from aqworker.task_options import TaskOptions as TaskOptions
from aqworker.tasks import AsyncTask as AsyncTask
from aqworker.tasks import Sender as Sender
from aqworker.tasks import SyncTask as SyncTask
from aqworker.tasks import Task as Task
from aqworker.worker.pool.autoscaler import Autoscaler as Autoscaler
from aqworker.worker.pool.thread_pool import Pool as Pool
from aqworker.worker.pool.thread_pool import ThreadPool as ThreadPool
from aqworker.workflows.steps import StepFailure as StepFailure

if not typing.TYPE_CHECKING:  # checkers read `X as X` as public; help() and `import *` need a list
    __all__ = sorted(name for name, value in globals().items() if callable(value))
