import pytest

from aqworker.control import wire
from aqworker.control.poll import Poll
from aqworker.drivers.broker import Roster


@pytest.mark.parametrize(("names", "is_cut_short"), [(None, True), ({"a": "w", "b": "w"}, False)])
def test_a_namesake_gets_the_whole_timeout_if_the_roster_lists_it(names, is_cut_short):
    request = wire.Request(v=wire.VERSION, command="ping", destination=["w"])
    poll = Poll(request, None, Roster(2, names))
    poll.add(wire.Reply(v=wire.VERSION, ticket="", member="a", node="w"))
    assert not poll.is_over()
    assert poll.awaits_only_namesakes() == is_cut_short
