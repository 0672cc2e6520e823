"""The rule for a window's width, against a model of a worker with a backlog."""

import pytest

from aqworker.worker.fetch.window_rule import MOST_EXTRA, WindowRule


class Model:
    def __init__(self, slots=2, load=0.5):
        self.now, self.slots, self.size = 0.0, slots, 2 * slots
        self.load, self.cpu_time = load, 0.0
        self.rule = WindowRule(lambda: self.now, lambda: self.cpu_time)

    @property
    def width(self):
        return self.size + self.rule.extra

    def step(self, seconds, finished, round_trip=0.0001, is_full=True, settling=0):
        self.now += seconds
        self.cpu_time += seconds * self.load
        self.rule.on_fetch(round_trip, is_full)
        self.rule.measure(self.size, finished, settling)

    def work(self, seconds, run_time, round_trip=0.0001, **terms):
        """Finish tasks as fast as the slots and the window allow. Return the last rate."""
        end, unfinished = self.now + seconds, 0.0
        while self.now < end:
            rate = min(self.slots / run_time, self.width / (run_time + 2 * round_trip))
            finished, unfinished = divmod(unfinished + rate * self.rule.interval, 1)
            self.step(self.rule.interval, int(finished), round_trip, **terms)
        return rate


@pytest.mark.parametrize("round_trip", [0.002, 0.01, 0.05])
def test_short_tasks_get_a_window_that_keeps_every_slot_busy(round_trip):
    model = Model()
    assert model.work(5, 0.001, round_trip) == 2000
    assert model.width <= 2 * 2000 * max(0.02, 4 * round_trip)


def test_a_window_has_a_most():
    model = Model()
    model.work(1, 0.000_001)
    assert model.rule.extra == MOST_EXTRA


@pytest.mark.parametrize("run_time", [0.02, 0.2, 5])
def test_long_tasks_keep_the_usual_window(run_time):
    model = Model()
    model.work(20, run_time, round_trip=0.002)
    assert model.width == model.size


def test_long_tasks_that_end_together_do_not_pass_for_short_ones():
    model = Model(slots=100)
    for _ in range(20):
        model.step(1, 1)
        model.step(0.01, 99, round_trip=0.05, settling=99)
        assert model.width == model.size


@pytest.mark.parametrize(
    ("slots", "load", "widens"), [(100, 0.98, False), (100, 0.7, True), (2, 0.98, True)]
)
def test_an_ample_window_widens_only_if_the_event_loop_has_time_to_spare(slots, load, widens):
    model = Model(slots, load)
    model.work(1, 0.001)
    assert (model.width > model.size) == widens


def test_the_widening_ends_with_the_step_that_makes_the_event_loop_fully_busy():
    model = Model(slots=100)
    while not model.rule.extra:
        model.step(0.01, 700)
    model.load = 1
    model.work(1, 0.001)
    assert model.width == 4 * model.size


def test_a_few_short_tasks_prove_nothing():
    model = Model()
    model.step(0.01, 20)
    assert model.width == model.size


def test_there_is_no_widening_without_a_backlog():
    model = Model()
    model.work(1, 0.0001, is_full=False)
    assert model.width == model.size


def test_a_fetch_that_waited_for_messages_is_not_taken_for_a_round_trip():
    model = Model()
    model.step(0.01, 1)
    for _ in range(100):
        model.step(0.01, 1)
        model.rule.on_fetch(5, is_full=True)
    assert model.width == model.size


def test_a_slow_store_gets_a_wider_window_up_to_a_quarter_of_a_second_of_work():
    model = Model(slots=100)
    for _ in range(100):
        model.step(0.01, 50, settling=model.width)
    assert model.width == pytest.approx(5000 / 4, abs=1)


def test_a_steady_load_changes_the_window_only_a_few_times():
    model, widths = Model(), set()
    for finished in [60, 100, 20, 140, 0, 90] * 100:
        model.step(0.01, finished)
        widths.add(model.width)
    assert len(widths) <= 5


def test_the_window_is_reset_soon_after_the_tasks_turn_long():
    model = Model()
    model.work(1, 0.0001)
    assert model.width > 100
    model.work(0.11, 1)
    assert model.width == model.size


def test_a_stall_of_the_process_does_not_reset_the_window():
    model = Model()
    model.work(1, 0.0001)
    width = model.width
    model.step(30, 0)
    assert model.width == width


def test_distrust_puts_off_the_widening():
    model = Model()
    for _ in range(100):
        model.rule.distrust()
        model.step(0.01, 20)
    assert model.width == model.size


def test_each_surplus_makes_the_next_widening_harder_until_one_ends_well():
    model = Model()

    def steps_to_widen(has_surplus):
        model.rule.reset(has_surplus)
        for steps in range(1, 1000):
            model.step(0.01, 10)
            if model.rule.extra:
                return steps
        raise AssertionError("it never widened")

    first, second, third, last = map(steps_to_widen, [False, True, True, False])
    assert first == last < second < third
