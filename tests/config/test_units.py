import math
from datetime import timedelta
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aqworker.config import units
from aqworker.config.settings import Settings


@pytest.mark.parametrize(
    ("text", "bounds"), [("10,3", (10, 3)), ("3, 10", (10, 3)), ("10", (10, 0))]
)
def test_autoscale_bounds_come_in_either_order(text, bounds):
    assert Settings(worker_autoscale=text).worker_autoscale == bounds


@given(
    st.integers(0, 10**6),
    st.sampled_from(
        [("s", 1), ("sec", 1), ("min", 60), ("minute", 60), ("h", 3600), ("day", 86_400)]
    ),
    st.sampled_from(["{}/{}", " {} / {} ", "{}/ {}\n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
)
def test_a_rate_means_the_same_however_it_is_typed(count, unit, layout, case):
    assert units.rate(case(layout.format(count, unit[0]))) == count / unit[1]


@pytest.mark.parametrize(
    "spelling",
    [
        *(
            "1H30M",
            "1 hour and 30 minutes",
            "1h, 30m",
            "90 MIN",
            "90\N{NO-BREAK SPACE}min",
            "+1.5h",
        ),
        *("PT1H30M", "pt90m", "P0DT5400S", "1:30:00", "0 days, 01:30:00", "5_400", "5_400 s"),
        *('"90m"', "'5400'\r\n", Decimal(5400), np.int32(5400), np.float32(5400)),
        np.timedelta64(90, "m"),
    ],
    ids=repr,
)
def test_a_duration_is_read_in_any_notation(spelling):
    seconds = units.seconds(spelling)
    assert (seconds, type(seconds)) == (5400, float)


@pytest.mark.parametrize(
    ("reader", "value", "advice"),
    [
        *((units.seconds, each, "minutes or months") for each in ("1M", "6 M", "1d 2M")),
        *((units.seconds, each, "Write days") for each in ("1mo", "2 Months", "1y", "P1M", "P1Y")),
        (units.seconds, "1:30", "Write '1h 30m' or '1m 30s'"),
        *((units.seconds, each, "Write 1.5 or 1500") for each in ("1,5", "3,600s")),
        *((units.seconds, each, "such as 30") for each in ("1h30", "60*60", "PT", "1:2:30:00")),
        *((units.seconds, each, "such as 30") for each in (np.timedelta64(5, "ns"), np.True_, 1j)),
        *((units.delay, each, "such as 30") for each in (Decimal("sNaN"), -math.inf, 10**400)),
        *((units.delay, each, "Unix timestamp") for each in (1.8e9, "1800000000", 1.8e12)),
        (units.rate, "10/M", "minutes or months"),
        (units.rate, "1000/month", "Write days"),
        (units.rate, "10/", "such as '5/s'"),
        (units.count, "10.000", "no dot"),
        (units.count, "1,5", "whole number"),
        (units.size, "1,5 MB", "such as '8 MiB'"),
        (units.size, "8", "from 1 KiB"),
    ],
    ids=lambda each: getattr(each, "__name__", repr(each)[:20]),
)
def test_what_could_be_misread_is_refused_with_what_to_write(reader, value, advice):
    with pytest.raises(ValueError, match=advice):
        reader(value)


@pytest.mark.parametrize(
    ("reader", "value", "amount"),
    [
        *((units.delay, each, 0) for each in (-0.2, "-5 min", "-PT1S", timedelta(seconds=-1))),
        (units.delay, str(timedelta(seconds=-1)), 0),
        (units.delay, "15000 days", 15_000 * 86_400),
        *((units.count, each, 10_000) for each in ("10,000", "10_000", "1e4", np.int64(10_000))),
        *((units.size, each, 2**20) for each in ("1m", "1M", "1Mi", "1 MiB")),
        *((units.size, each, 10**6) for each in ("1Mb", "1mb", "1_000 kB")),
        *((units.rate, each, 2) for each in ("120 per minute", "20/10s", "'2/s'", Decimal(2))),
    ],
    ids=lambda each: getattr(each, "__name__", repr(each)),
)
def test_an_amount_is_read_as_meant(reader, value, amount):
    assert reader(value) == amount
