import pytest

from aqworker.cli import arguments
from aqworker.worker.commands import BUILT_IN


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("revoke 1 b --terminate", {"task_id": ["1", "b"], "terminate": True}),
        ("time_limit add 5 --hard=1min", {"task_name": "add", "soft": "5", "hard": "1min"}),
        ('revoke ["a","b"] c,d', {"task_id": ["a", "b", "c,d"]}),
        ("autoscale 10 3", {"max": 10, "min": 3}),
        ("add_consumer q --routing_key k x", {"queue": "q", "exchange": "x", "routing_key": "k"}),
        ("revoke_by_stamped_headers a=1 a=2 b=x=y", {"headers": {"a": ["1", "2"], "b": "x=y"}}),
        ("pool_restart a b --reload", {"modules": ["a", "b"], "reload": True}),
    ],
)
def test_a_commands_signature_reads_its_words(words, expected):
    name, *rest = words.split()
    assert arguments.parse(BUILT_IN[name], rest) == expected
