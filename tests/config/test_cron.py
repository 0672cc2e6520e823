import itertools
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from aqworker.config.cron import read_cron

START = datetime(2031, 1, 1, tzinfo=UTC)


def times(text, start=START, count=30):
    found = read_cron(text).times_after(start.timestamp(), start.tzinfo)
    return list(itertools.islice(found, count))


def by_cronsim(text):
    return [each.timestamp() for each in itertools.islice(CronSim(text, START), 30)]


MEANINGS = {
    "0 * * * *": ["*/60 * * * *", "0-59/60 * * * *", "@HOURLY", "hourly", "0 0 * * * ?"],
    "0 0 * * *": ["0 */24 * * *", "00\t00 * * *\r\n", "'0 0 * * *'", "0 0 * * * # at night"],
    "0,45 * * * *": ["*/45 * * * *", "0, 45 * * * *", "0 , 45 * * * *", "* / 45 * * * *"],
    "0,7,14,21,28,35,42,49,56 * * * *": ["*/7 * * * *"],
    "5,20,35,50 * * * *": ["5/15 * * * *", "0 5/15 * 1/1 * ? *", "cron(5/15 * * * ? *)"],
    "0 22,23,0,1,2 * * *": ["0 22-2 * * *", "0 22\N{EN DASH}2 * * *"],
    "5 * * * *": ["5/60 * * * *"],
    "0 22,0,2,4 * * *": ["0 22-4/2 * * *"],
    "0 9 * * 5,6,0,1": ["0 9 * * FRI-MON", "0 9 * * 5-1", "0 9 * * Friday - monday"],
    "0 9 * * 6,1": ["0 9 * * SAT-MON/2"],
    "0 9 * * 6,0": ["0 9 * * sat-sun", "0 9 * * 6-7", "0 9 * * Sat, Sun"],
    "0 9 * * 0,1,2": ["0 9 * * 7-2", "0 9 * * SUN-TUES", "0 9 ? * 0-2", "0 9 ? * SUN-TUE *"],
    "0 9 1 11,12,1,2 *": ["0 9 1 Nov-February *", "0 0 9 1 11-2 ?"],
    "0 9 * * 5L": ["0 9 * * FRIL", "0 9 * * fri#L", "0 9 * * L5", "0 0 9 ? * FRIL"],
    "0 9 * * 1#2": ["0 9 * * Monday#2", "cron(0 9 ? * MON#2 *)"],
    "0 9 L,LW * *": ["0 9 l,lw * ?"],
    "30 4 1,15 * 5": ["30 4 1,15 * FRI"],
    "*/20 5 3 * * 1": ["0/20 5 3 * * MON", "0,20,40 5 3 * * 1"],
}


@pytest.mark.parametrize(("plain", "spellings"), MEANINGS.items(), ids=list(MEANINGS))
def test_an_expression_is_read_as_meant(plain, spellings):
    for spelling in spellings:
        assert times(spelling) == by_cronsim(plain), spelling


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("*/90 * * * *", "every='90min'"),
        ("0 */36 * * *", "every='36h'"),
        ("0 0 */45 * *", "every='45d'"),
        ("0 0 * * */14", "every='14d'"),
        ("*/90 * * * * *", "every='90s'"),
        ("0 9-17/12 * * *", "among the values 9 to 17"),
        ("30/45 * * * *", "every='45min'"),
        ("30/30 * * * *", "among the values 30 to 59"),
        ("0 12/18 * * *", "every='18h'"),
        *((f"0 9 {days} * MON", "MON#1") for days in ("1,2,3,4,5,6,7", "1-3,4-7", "1,15-21")),
        ("*/0 * * * *", "bad minute"),
        ("0 0 * * MON/2", "List the days"),
        ("0 24 * * *", "Midnight is 0"),
        ("0 9-24 * * *", "Midnight is 0"),
        ("0 0 0 * *", "from 1 to 31"),
        ("0 0 30 2 *", "never comes"),
        ("0 0 31 4,6 *", "never comes"),
        ("0 9 1-7 * MON", "MON#1"),
        ("0 9 15W * *", "LW for the last weekday"),
        ("0 9 L-3 * *", "L for the last day"),
        ("0 9 * * L", "FRIL for the last"),
        ("0 9 * * FRI#6", "a week from 1 to 5"),
        ("0 9 * * 5 #2", "bad day-of-week"),
        ("0 9 * * */8", "every='8d'"),
        ("H/15 * * * *", "Jenkins"),
        ("0 0 9 ? * 2-6", "1 is Sunday in Quartz"),
        ("cron(0 9 ? * 6L *)", "1 is Sunday in Quartz"),
        ("0 9 * * * 2031", "no year"),
        ("0 0 9 * * ? 2031-2032", "no year"),
        ("*/5****", "wrong number of fields"),
        ("", "wrong number of fields"),
        ("@every 1h30m", "every='1h30m'"),
        ("rate(5 minutes)", "every='5 minutes'"),
        ("@reboot", "use a resource"),
        ("0 3 * * * /usr/bin/backup --key hunter2", r"Write only '0 3 \* \* \*'"),
        ("0 3 * * * monitor.sh", "a crontab's command"),
        ("@daily root hunter2", "a crontab's command"),
        *((f"30 9 * * * {zone}", f"tz='{zone}'") for zone in ("UTC", "Europe/Berlin", "EST")),
        ("0 30 9 * * MON Asia/Tokyo", r"cron='0 30 9 \* \* MON', tz='Asia/Tokyo'"),
        ("@daily UTC", "tz='UTC'"),
        ("TZ=UTC+2 0 3 * * *", "Use tz="),
        (300, "use every="),
    ],
)
def test_what_would_be_misread_is_refused_with_what_to_write(text, advice):
    with pytest.raises(ValueError, match=advice) as caught:
        read_cron(text)
    assert "hunter2" not in str(caught.value)


def test_an_expression_with_seconds_follows_clock_changes_as_one_without():
    berlin = ZoneInfo("Europe/Berlin")
    for day in (datetime(2031, 3, 29, tzinfo=berlin), datetime(2031, 10, 25, tzinfo=berlin)):
        assert times("10 30 2 * * *", day) == [each + 10 for each in times("30 2 * * *", day)]
    assert times("10,20 0 * * * *", START.replace(second=10), 1) == [START.timestamp() + 20]


def field(low, high):
    number = st.integers(low, high)
    span = st.tuples(number, number).map(sorted)
    term = st.one_of(
        st.just("*"),
        number.map(str),
        st.integers(1, high).map("*/{}".format),
        span.filter(lambda ends: ends[1] - ends[0] != 6).map(lambda ends: "{}-{}".format(*ends)),
    )
    return st.lists(term, min_size=1, max_size=2).map(",".join)


@settings(max_examples=40, derandomize=True)
@given(st.tuples(field(0, 59), field(0, 23), field(1, 28), field(1, 12), field(0, 7)))
def test_standard_cron_keeps_its_meaning(fields):
    text = " ".join(fields)
    assert times(text, count=5) == by_cronsim(text)[:5]
