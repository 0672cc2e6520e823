"""Which errors make one group."""

from datetime import UTC, datetime

import pytest

from aqworker.dead_letters.groups import Groups
from aqworker.formats.records import Failure

NOW = datetime.now(UTC)


def grouped(*messages, groups=None, task="job"):
    groups = groups or Groups()
    for text in messages:
        groups.add(task, Failure("E", text), NOW)
    return [(group.error, group.count) for group in groups.largest()]


@pytest.mark.parametrize(
    ("one", "other", "title"),
    [
        ("order 4711 declined (402)", "order 9 declined (402)", "order … declined (402)"),
        ("off by -1.5 at 12:00:01", "off by 1,200 at 2030-01-31T09:00Z", "off by … at …"),
        ("can't find 'ann b'", "can't find \"o'neil\"", "can't find …"),
        ("no ch_3Mx, sorry", "no 0b9e6c1a-77f2-4e0b-a1c3-5d2f8e9b7a10, sorry", "no …, sorry"),
        ("ann@example.com bounced", "bob@example.org bounced", "… bounced"),
        ("GET https://a.test/u/7?x=1 failed", "GET https://a.test/u/81 failed", "GET … failed"),
        ("lacks [1, 2, 3]", "lacks [4]", "lacks […]"),
        ("订单4711被拒绝", "订单4712被拒绝", "订单…被拒绝"),
        ("bad row\nDETAIL: one", "bad row\nDETAIL: other", "bad row"),
        ("7 " + "x" * 300, "4711 " + "x" * 400, f"… {'x' * 199}…"),
    ],
)
def test_errors_that_differ_only_in_values_are_one_group(one, other, title):
    assert grouped(one, other) == [(f"E: {title}", 2)]


def test_errors_that_differ_in_wording_are_not():
    assert len(grouped("order 1 declined", "order 1 missing", "can't go", "can't stay")) == 4


def test_errors_that_never_repeat_leave_room_for_the_groups_of_other_tasks():
    groups = Groups()
    assert len(grouped(*(chr(0x4E00 + n) for n in range(6000)), groups=groups, task="noisy")) == 100
    assert grouped("late", "late", groups=groups)[0] == ("E: late", 2)
