"""What every store driver must do for saved schedules."""

import asyncio

import pytest

from aqworker.drivers.broker import PAGE, PAGE_BYTES
from aqworker.drivers.timetable import ScheduleChange, SchedulePosition, ScheduleRow

pytestmark = pytest.mark.on("sqlite", "redis", "postgres")

T = 1_900_000_000_123


@pytest.fixture
async def timetable(make_backend):
    return make_backend().store.timetable


def saving(name="a", body=b"terms", at=T, first=T + 10, id=""):
    return ScheduleChange(name, body, at, first, id)


async def test_rows_come_due_in_order_and_in_their_own_namespace(timetable, make_backend):
    await timetable.apply([saving(name, first=T + n) for name, n in (("c", 3), ("a", 1), ("b", 2))])
    assert list(await timetable.upcoming(None, None)) == ["a", "b", "c"]
    assert await timetable.upcoming(T + 2, None) == {"a": T + 1, "b": T + 2}
    assert await timetable.upcoming(T + 2, 1) == {"a": T + 1}
    assert await timetable.read(["x", "b"]) == [
        None,
        ScheduleRow("b", b"terms", SchedulePosition(T + 2, T + 2)),
    ]
    other = make_backend(namespace="other").store.timetable
    assert (await other.upcoming(None, None), await other.read(["a"])) == ({}, [None])


async def test_a_scan_finds_every_name_in_pages(timetable):
    names = {f"é {number}" for number in range(PAGE)}
    await timetable.apply(list(map(saving, names)))
    await timetable.apply([saving("last")])
    found, cursor = await timetable.scan("")
    while cursor:
        more, cursor = await timetable.scan(cursor)
        found += more
    assert set(found) == names | {"last"}


async def test_only_a_change_that_makes_a_difference_says_so(timetable):
    changes = [
        saving(),
        saving(first=T + 99),
        ScheduleChange("b"),
        saving("b"),
        ScheduleChange("b"),
    ]
    assert await timetable.apply(changes) == [True, False, False, True, True]
    assert await timetable.upcoming(None, None) == {"a": T + 10}


@pytest.mark.parametrize(("at", "expected"), [(T + 9, T + 50), (T + 10, T + 10)])
async def test_new_terms_keep_the_last_tick_and_one_that_is_owed(timetable, at, expected):
    await timetable.apply([saving()])
    (row,) = await timetable.read(["a"])
    await timetable.advance([(row, SchedulePosition(T + 10, T + 30, T))])
    await timetable.apply([saving(body=b"new", at=at, first=T + 50)])
    assert await timetable.read(["a"]) == [
        ScheduleRow("a", b"new", SchedulePosition(expected, expected, T))
    ]


@pytest.mark.parametrize("since", ["advanced", "changed", "deleted"])
async def test_a_row_is_advanced_only_if_it_is_as_it_was_read(timetable, since):
    await timetable.apply([saving()])
    (row,) = await timetable.read(["a"])
    if since == "advanced":
        await timetable.advance([(row, SchedulePosition(T + 20, T + 20, T + 10))])
    else:
        await timetable.apply([saving(body=b"new" if since == "changed" else b"")])
    before = await timetable.read(["a"]), await timetable.upcoming(None, None)
    assert before[0] != [row]
    await timetable.advance([(row, SchedulePosition(T + 77, T + 77, T + 10))])
    assert (await timetable.read(["a"]), await timetable.upcoming(None, None)) == before


async def test_a_change_with_an_id_is_applied_once(timetable, make_backend):
    rivals = [make_backend().store.timetable for _ in range(3)]
    answers = await asyncio.gather(*(each.apply([saving(id="1")]) for each in rivals))
    assert sorted(answers) == [[False], [False], [True]]
    assert await timetable.apply([ScheduleChange("a", id="2"), saving(id="1")]) == [True, False]
    assert await timetable.upcoming(None, None) == {}


async def test_pages_are_bounded_in_count_and_in_bytes(timetable):
    names = [f"{number:04}" for number in range(PAGE + 1)]
    await timetable.apply([saving(name) for name in names[:PAGE]])
    await timetable.apply([saving(names[PAGE])])
    assert [len(page) async for page in timetable.pages(names)] == [PAGE, 1]
    await timetable.apply([saving(name, b"x" * (PAGE_BYTES // 2)) for name in names[:2]])
    assert [len(page) async for page in timetable.pages(names[:5])] == [2, 3]
