"""The RabbitMQ driver."""

from aqworker.brokers.amqp.broker import AmqpBroker

__all__ = ["AmqpBroker"]
