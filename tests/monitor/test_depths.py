from aqworker.monitor.depths import DepthHistory


def test_a_history_keeps_an_hour_and_shows_an_outage_as_a_gap():
    history = DepthHistory()
    for tick in range(80_000):
        history.add(tick / 10, tick, None)
    assert len(history._times) < 2500
    history.add(8100, 7, 2.5)
    points = history.points(8110, 10, 12)
    assert [each.backlog for each in points] == [79_999] * 3 + [None] * 8 + [7]
    assert (points[0].oldest_age, points[-1].oldest_age) == (None, 2.5)
