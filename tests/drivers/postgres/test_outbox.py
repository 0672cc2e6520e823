"""The rows of a sequence leave the outbox in order, and hold up no others."""

import asyncio
import random
from collections import defaultdict

import pytest

from aqworker.drivers.broker import PAGE, Outgoing
from aqworker.drivers.outbox import Staged
from tests.support.drivers import LANE

pytestmark = pytest.mark.on("postgres")


def staged(*names):
    """A name's first letter is its sequence, unless that is a dash."""
    return [
        Staged(Outgoing(LANE, name.encode()), name, None, None, name[0].strip("-") or None)
        for name in names
    ]


def names(rows):
    return [row.outgoing.body.decode() for row in rows]


@pytest.fixture
async def outbox(make_backend):
    return make_backend().outbox


async def test_a_row_waits_while_an_earlier_one_is_taken_or_postponed(outbox, make_backend):
    other = make_backend().outbox
    await outbox.append(staged("a1", "a2"))
    first, second = await outbox.take(60)
    await outbox.append(staged("a3", "b1", "-1", "a4"))
    assert names(await other.take(60)) == ["b1", "-1"]

    await outbox.postpone([second], 60)
    await outbox.remove([first])
    assert await other.take(60) == []
    await outbox.remove([second])
    assert names(await other.take(60)) == ["a3", "a4"]


async def test_rows_whose_turn_has_run_out_come_again_before_those_behind_them(outbox):
    await outbox.append(staged("a1"))
    taken = await outbox.take(60)
    await outbox.append(staged("a2"))
    assert await outbox.take(60) == []
    await outbox.append(staged("a3"))
    await outbox.postpone(taken, 0)
    rows = await outbox.take(60)
    assert (names(rows), [row.is_repeat for row in rows]) == (["a1", "a2", "a3"], [1, 0, 0])


async def test_a_long_sequence_that_is_held_up_hides_no_other_row(outbox):
    await outbox.append(staged("a"))
    head = await outbox.take(60)
    await outbox.append(staged(*(behind := [f"a{n}" for n in range(2 * PAGE + 1)]), "-"))
    assert names(await outbox.take(60)) == ["-"]
    await outbox.remove(head)
    relayed = []
    while rows := await outbox.take(60):
        assert len(rows) <= PAGE
        relayed += names(rows)
        await outbox.remove(rows)
    assert relayed == behind


async def test_a_sequence_is_known_for_as_long_as_it_has_rows_in_this_namespace(
    outbox, make_backend, conf
):
    await outbox.append(staged("a1", "b1"))
    stranger = make_backend(namespace=f"{conf['namespace']}x").outbox
    assert await stranger.sequences_among({"a"}) == set()
    await outbox.remove((await outbox.take(60))[1:])
    assert await outbox.sequences_among({"a", "b", "c"}) == {"a"}


@pytest.mark.usefixtures("no_deadlocks")
async def test_racing_relays_keep_each_sequence_in_order_and_strand_no_row(make_backend):
    relayed = defaultdict(list)

    async def send(outbox):
        for n in range(50):
            await outbox.append(staged(*(f"{key}{n}" for key in "abc")))

    async def relay(outbox, chance):
        while sum(map(len, relayed.values())) < 150:
            rows = await outbox.take(60)
            done = chance.randint(0, len(rows))
            await outbox.postpone(rows[done:], chance.choice([0, 0.005]))
            for name in names(rows[:done]):
                relayed[name[0]].append(int(name[1:]))
            await outbox.remove(rows[:done])

    relays = [relay(make_backend().outbox, random.Random(seed)) for seed in range(3)]
    async with asyncio.timeout(30):
        await asyncio.gather(send(make_backend().outbox), *relays)
    assert relayed == {key: [*range(50)] for key in "abc"}
