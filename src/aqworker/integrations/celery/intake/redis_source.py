"""Taking from Celery's queues on Redis.

kombu pops a message and then records it, so a worker that is killed in between loses it. Here one
script does both. The record is kombu's own, with a time so far back that it lapses within seconds
rather than after the visibility timeout.
"""

import contextlib
import re
import secrets
import socket
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

import kombu
import redis
from kombu.utils import json
from kombu.utils.scheduling import cycle_by_name

from aqworker.integrations.celery.intake.sources import Quotas, ReturnedMessage, TakenMessage
from aqworker.runtime.batching import MAX_BYTES

HOLD = 5
"""For how many seconds a message stays with a worker that shows no sign of life."""

_LOWEST_PRIORITY = 9
_MOST_WATCHERS = 8
_WATCH_SECONDS = 30
_DELIVERY_TAG = re.compile(rb'"delivery_tag": "([0-9a-f-]{36})"')
_PROPERTIES_SIZE = 4096
_TAKE, _RESTORE = (
    (files(__package__) / "lua" / f"{name}.lua").read_text() for name in ("take", "restore")
)


class RedisSource:
    def __init__(self) -> None:
        self._redis: Any = None
        self._held: set[Any] = set()
        self._watchers: dict[str, _Watcher] = {}
        self._broadcasts: dict[str, Any] = {}
        self._lists_used: set[str] = set()

    def open(self, connection: kombu.Connection) -> None:
        # The channel has the transport's options, and its pool knows of TLS and Sentinel.
        channel: Any = connection.default_channel
        self._channel = channel
        self._redis = redis.Redis(connection_pool=channel.pool)  # which prefixes no key
        self._take, self._restore = map(self._redis.register_script, (_TAKE, _RESTORE))
        self._unacked = [self._key(channel.unacked_key), self._key(channel.unacked_index_key)]
        self._backdating = HOLD - channel.visibility_timeout
        self._order: Any = cycle_by_name(channel.queue_order_strategy)()

    def declare(self, queue: kombu.Queue) -> None:
        queue(self._channel).declare()
        if queue.name in self._channel._fanout_queues and queue.name not in self._broadcasts:
            self._broadcasts[queue.name] = listener = self._redis.pubsub()
            listener.psubscribe(self._key(self._channel._get_subscribe_topic(queue.name)))
            listener.get_message(timeout=None)  # the confirmation

    def take(self, quotas: Quotas) -> list[TakenMessage]:
        with_room = [queue for queue, quota in quotas.items() if quota]
        heard = [
            each for queue in with_room for each in self._read_broadcasts(queue, quotas[queue])
        ]
        return heard or self._pop(with_room, quotas)

    def watch(self, quotas: Quotas) -> list[socket.socket]:
        """Each list needs a connection, so other priorities are watched once they are in use."""
        queues = [queue for queue, quota in quotas.items() if quota]
        usual = [self._list(queue, 0) for queue in queues]
        others = [key for key in self._lists(queues) if key in self._lists_used]
        for key in usual + others:
            if key not in self._watchers and len(self._watchers) < _MOST_WATCHERS:
                self._watchers[key] = _Watcher(self._channel.pool, key)
        watchers = [self._watchers[key] for key in {*usual, *others} & self._watchers.keys()]
        listeners = [self._broadcasts[queue] for queue in queues if queue in self._broadcasts]
        sockets = [each.watch() for each in watchers]
        return [*filter(None, sockets), *(each.connection._sock for each in listeners)]

    def ack(self, done: Sequence[TakenMessage], quotas: Quotas) -> bool:
        if tags := [each.receipt for each in done if each.receipt]:
            unacked, index = self._unacked
            self._redis.pipeline().hdel(unacked, *tags).zrem(index, *tags).execute()
            self._held.difference_update(tags)
        return True

    def keep_alive(self) -> None:
        self._renew_and_restore(self._backdating)

    def requeue_unacked(self) -> None:
        if self._held:
            self._renew_and_restore(self._backdating - HOLD)

    def republish(self, queue: str, messages: Iterable[ReturnedMessage]) -> None:
        channel, pipeline = self._channel, self._redis.pipeline()
        for body, headers, properties in reversed(list(messages)):
            priority = properties.get("priority")
            envelope = channel.prepare_message(
                body, priority, "application/json", "utf-8", headers, properties
            )
            channel._inplace_augment_message(envelope, "", queue)
            key = self._list(queue, channel._get_message_priority(envelope))
            pipeline.rpush(key, json.dumps(envelope))
        pipeline.execute()

    def close(self) -> None:
        for each in [*self._watchers.values(), *self._broadcasts.values()]:
            each.close()
        self._watchers, self._broadcasts = {}, {}
        if self._redis is not None:
            self._redis.connection_pool.disconnect()

    def urgency(self, priority: int, queue: kombu.Queue) -> float:
        return 1 - min(priority, _LOWEST_PRIORITY) / _LOWEST_PRIORITY

    def _pop(self, queues: list[str], quotas: Quotas) -> list[TakenMessage]:
        if not queues:
            return []
        if set(queues) != set(self._order.items):
            self._order.update(queues)
        queues = self._order.consume(len(queues))
        is_ordered = self._channel.queue_order_strategy != "round_robin"
        terms = [f"aqworker-{secrets.token_hex(8)}-", self._backdating, max(quotas.values())]
        terms += [MAX_BYTES, int(is_ordered), *(x for q in queues for x in (q, quotas[q]))]
        lists, taken = self._lists(queues), []
        for number, tag, envelope in self._take([*self._unacked, *lists], terms):
            self._held.add(tag)
            self._lists_used.add(lists[number - 1])
            queue = queues[(number - 1) % len(queues)]
            taken.append(TakenMessage(queue, envelope, tag, _unique_tag(envelope)))
        if taken:
            self._order.rotate(taken[0].queue)
        return taken

    def _read_broadcasts(self, queue: str, quota: int) -> list[TakenMessage]:
        """Redis keeps no broadcast, so there is nothing to acknowledge."""
        heard: list[TakenMessage] = []
        listener = self._broadcasts.get(queue)
        while listener and len(heard) < quota and (news := listener.get_message()):
            if news["type"] == "pmessage":
                heard.append(TakenMessage(queue, news["data"], None))
        return heard

    def _renew_and_restore(self, backdating: float) -> None:
        terms = [self._channel.visibility_timeout, backdating, *self._held]
        theirs = self._restore(self._unacked, terms)
        for tag in theirs if self._channel.ack_emulation else ():
            with contextlib.suppress(ValueError, RecursionError):  # an entry that kombu cannot read
                self._channel.qos.restore_by_tag(tag)

    def _lists(self, queues: list[str]) -> list[str]:
        return [self._list(q, step) for step in self._channel.priority_steps for q in queues]

    def _list(self, queue: str, priority: int) -> str:
        return self._key(self._channel._q_for_pri(queue, priority))

    def _key(self, name: str) -> str:
        return f"{self._channel.global_keyprefix or ''}{name}"


def _unique_tag(envelope: bytes) -> bytes | None:
    """kombu gives each message a UUID. That stays when kombu restores it, unlike its bytes."""
    found = _DELIVERY_TAG.findall(envelope[-_PROPERTIES_SIZE:])
    return found[-1] if found else None


class _Watcher:
    """Waits for a list to have a message, by moving its head to where it already is."""

    def __init__(self, pool: Any, key: str) -> None:
        self._connection = pool.connection_class(**pool.connection_kwargs)
        self._key = key
        self._is_waiting = False

    def watch(self) -> socket.socket | None:
        """Return None if the server has refused the last wait, as one that is full does."""
        connection, key = self._connection, self._key
        if self._is_waiting and connection.can_read():
            self._is_waiting = False
            try:
                connection.read_response()
            except redis.ResponseError:
                return None
        if not self._is_waiting:
            connection.send_command("BLMOVE", key, key, "RIGHT", "RIGHT", _WATCH_SECONDS)
            self._is_waiting = True
        sock: socket.socket = connection._sock
        return sock

    def close(self) -> None:
        self._connection.disconnect()
