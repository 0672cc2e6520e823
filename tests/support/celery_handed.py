"""A worker's module for the tests of the hand-over. The environment says where it is to die."""

import asyncio
import os
import signal
from dataclasses import dataclass

from kombu.utils.json import register_type

from aqworker import App
from tests.support.celery_apps import celery_from_environment
from tests.support.celery_sample import note

celery_app = celery_from_environment()
app = App("handed")


class Money:
    def __init__(self, cents):
        self.cents = cents


register_type(Money, "money", lambda money: money.cents, lambda cents: Money(cents))


@dataclass
class Order:
    number: int


@app.task(name="cents")
def cents(prices: list[Money], order: Order):
    return [os.getpid(), sum(each.cents for each in prices), order.number]


@app.task(name="count")
async def count(log, number):
    if step:  # a run that the kill interrupts may rightly be repeated
        await asyncio.Event().wait()
    note(log, number)
    return number


def _die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


if step := os.environ.get("DIE_BEFORE"):
    from aqworker.integrations.celery.intake.hand_over import HandOver
    from aqworker.integrations.celery.intake.intake import Intake

    setattr(*{"publish": (HandOver, "_publish"), "ack": (Intake, "_ack")}[step], _die)
