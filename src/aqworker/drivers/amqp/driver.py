"""Where the RabbitMQ driver is entered."""

from aqworker.drivers.amqp.broker import AmqpBroker
from aqworker.drivers.amqp.revocations import AmqpRevocations
from aqworker.drivers.driver import BaseDriver


class Driver(BaseDriver):
    def broker(self, backlog: int | None) -> AmqpBroker:
        return AmqpBroker(self.url, self.settings, backlog)

    def store(self, durable: bool) -> AmqpRevocations:
        return AmqpRevocations(self.url, self.settings)
