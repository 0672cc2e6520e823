"""When a scan starts from the floor, and when from further down."""

import itertools
from types import SimpleNamespace

import pytest

from aqworker.drivers.postgres import floor as module
from aqworker.drivers.postgres.floor import Floor

STEP = 0.01


@pytest.fixture
def scan(monkeypatch):
    """Scan every STEP seconds. A position is the time of the scan that reached it."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(module, "time", clock)

    def scan(floor, times, bottom_cost):
        starts = []
        for _ in range(times):
            clock.now += STEP
            starts.append((clock.now, start := floor.start()))
            floor.advance(clock.now, bottom_cost if start is None else 0)
        return starts

    return scan


def from_bottom(starts):
    return [now for now, start in starts if start is None]


def test_cheap_scans_all_start_from_the_bottom_even_after_a_slow_one(scan):
    floor = Floor(None)
    starts = scan(floor, 5, STEP / 20) + scan(floor, 1, 40) + scan(floor, 5, STEP / 20)
    assert len(from_bottom(starts)) == 11
    assert floor.patience(1) == 1


def test_costly_scans_from_the_bottom_leave_nine_times_as_long_for_others(scan):
    times = from_bottom(scan(Floor(None), 1000, 0.1))[2:]
    pauses = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert len(pauses) > 5
    assert pauses == pytest.approx([0.9] * len(pauses), abs=2 * STEP)


def test_a_row_that_is_a_little_late_need_not_wait_for_a_scan_from_the_bottom(scan):
    floor = Floor(None)
    scan(floor, 300, 0.1)
    reaches = [now - start for now, start in scan(floor, 300, 0.1) if start is not None]
    assert all(max(reaches[at : at + 7]) > 0.8 for at in range(len(reaches) - 7))
    assert max(reaches) < 2
    assert sum(reach < 2 * STEP for reach in reaches) > 200
    assert floor.patience(10) < 1
