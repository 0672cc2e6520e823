"""Taking from Celery's queues on RabbitMQ.

RabbitMQ sends another message for each ack, and what it has sent no longer counts in a queue's
depth. So a consumer is cancelled before any ack that would bring more than there is room for.
Sending the excess back instead would count against a quorum queue's delivery limit.
"""

import contextlib
import functools
import socket
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import amqp
import kombu
from kombu.transport import native_delayed_delivery as delays

from aqworker.integrations.celery.intake import envelopes
from aqworker.integrations.celery.intake.sources import Quotas, ReturnedMessage, TakenMessage
from aqworker.runtime.batching import MAX_BYTES

_HIGHEST_PRIORITY = 9


class _Receipt(NamedTuple):
    channel: object
    tag: int


class _Consumer(NamedTuple):
    tag: str
    prefetch: int


class AmqpSource:
    def __init__(self, delay_queue_type: str | None) -> None:
        """`delay_queue_type` is set if producers send their delays through RabbitMQ's queues."""
        self._delay_queue_type = delay_queue_type
        self._bytes_read = 0
        self._consumers: dict[str, _Consumer] = {}
        self._arrived: list[TakenMessage] = []
        self._auto_deleted: set[str] = set()
        """The queues that RabbitMQ deletes with their last consumer, such as a Broadcast."""

    def open(self, connection: Any) -> None:
        self._connection, self._channel = connection, connection.channel()
        self._channel.auto_decode = False
        if self._delay_queue_type:
            delays.declare_native_delayed_delivery_exchanges_and_queues(
                connection, self._delay_queue_type
            )

    def declare(self, queue: kombu.Queue) -> None:
        """A queue that exists is used as it is, whatever arguments the app would give it."""
        is_there = self._exists(queue.name)
        with self._connection.channel() as channel:
            bound: Any = queue(channel)
            if not is_there:
                bound.declare()
            elif not bound.no_declare:
                self._bind(bound)
        if bound.auto_delete:
            self._auto_deleted.add(queue.name)
        elif self._delay_queue_type and bound.exchange.type != "direct":
            delays.bind_queue_to_native_delayed_delivery_exchange(self._connection, queue)

    def take(self, quotas: Quotas) -> list[TakenMessage]:
        self._cancel_excess(quotas)
        self._read()
        arrived, self._arrived, taken = self._arrived, [], []
        for each in arrived:
            if self._is_wanted(each, quotas):
                taken.append(each)
            elif each.queue in self._auto_deleted:
                self._arrived.append(each)
            else:
                self._channel.basic_reject(each.receipt.tag, requeue=True)
        self._consume(quotas, but={each.queue for each in taken})
        return taken

    def watch(self, quotas: Quotas) -> list[socket.socket] | None:
        self._read()
        has_some = any(self._is_wanted(each, quotas) for each in self._arrived)
        return None if has_some else [self._connection.connection.sock]

    def ack(self, done: Sequence[TakenMessage], quotas: Quotas) -> bool:
        if done[0].receipt.channel is not self._channel:  # the connection was lost meanwhile
            return False
        self._cancel_excess(quotas)
        tags = [each.receipt.tag for each in done]
        if all(each.receipt.tag > max(tags) for each in self._arrived):
            # As one command, since a quorum queue drops a long backlog of them with the channel.
            self._channel.basic_ack(max(tags), multiple=True)
        else:
            for tag in tags:
                self._channel.basic_ack(tag)
        self._channel.basic_qos(0, 1, False)  # an ack has no reply, and this has one
        return True

    def keep_alive(self) -> None:
        self._read()
        self._connection.heartbeat_check()

    def requeue_unacked(self) -> None:
        self._cancel_excess({})  # or py-amqp warns of each message that arrives during the close
        self._channel.close()

    def republish(self, queue: str, messages: Iterable[ReturnedMessage]) -> None:
        with self._connection.channel() as channel:
            channel.tx_select()  # whose commit confirms them all
            for body, headers, properties in messages:
                content = {"content_type": "application/json", "content_encoding": "utf-8"}
                message = amqp.Message(body, application_headers=headers, **content, **properties)
                # With the app's `confirm_publish`, the channel's own method refuses a transaction.
                amqp.Channel.basic_publish(channel, message, routing_key=queue)
            channel.tx_commit()

    def close(self) -> None:
        self._consumers, self._arrived, self._auto_deleted = {}, [], set()

    def urgency(self, priority: int, queue: kombu.Queue) -> float:
        declared = (queue.queue_arguments or {}).get("x-max-priority")
        highest = declared or getattr(queue, "max_priority", None) or _HIGHEST_PRIORITY
        return min(priority / int(highest), 1)

    def _exists(self, name: str) -> bool:
        with self._connection.channel() as channel:
            try:
                channel.queue_declare(name, passive=True)
            except amqp.NotFound:
                return False
        return True

    def _bind(self, queue: Any) -> None:
        if queue.exchange and queue.exchange.name:
            queue.exchange.declare()
            queue.queue_bind()
        for binding in queue.bindings:
            binding.declare(queue.channel)
            binding.bind(queue)

    def _is_wanted(self, arrived: TakenMessage, quotas: Quotas) -> bool:
        """Other consumers are cancelled in time, so only an auto-deleted queue can overshoot."""
        queue = arrived.queue
        return bool(quotas.get(queue)) if queue in self._auto_deleted else queue in quotas

    def _consume(self, quotas: Quotas, but: set[str]) -> None:
        for queue, share in _shares(quotas).items():
            if share and queue not in self._consumers and queue not in but:
                prefetch = max(1, share // 2)  # so that it can stay while the room varies
                self._channel.basic_qos(0, prefetch, False)
                tag = self._channel.basic_consume(
                    queue, callback=functools.partial(self._on_message, queue)
                )
                self._consumers[queue] = _Consumer(tag, prefetch)

    def _cancel_excess(self, quotas: Quotas) -> None:
        """Cancel the consumers whose prefetch, which is fixed, is too large or far too small."""
        shares = _shares(quotas)
        for queue, (tag, prefetch) in list(self._consumers.items()):
            if (
                not prefetch <= shares.get(queue, 0) < 8 * prefetch
                and queue not in self._auto_deleted
            ):
                self._channel.basic_cancel(tag)
                del self._consumers[queue]

    def _read(self) -> None:
        with contextlib.suppress(TimeoutError):
            self._bytes_read = 0
            while self._bytes_read < MAX_BYTES:
                self._connection.drain_events(timeout=0)

    def _on_message(self, queue: str, message: Any) -> None:
        envelope, delivery = envelopes.of_amqp(message), message.delivery_info
        self._bytes_read += len(envelope)
        receipt = _Receipt(self._channel, delivery["delivery_tag"])
        self._arrived.append(
            TakenMessage(queue, envelope, receipt, redelivered=delivery["redelivered"])
        )


def _shares(quotas: Quotas) -> Quotas:
    """Each queue has a consumer of its own, and they all draw on the same room."""
    sharing = sum(map(bool, quotas.values())) or 1
    return {queue: -(-quota // sharing) for queue, quota in quotas.items()}
