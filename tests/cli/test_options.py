import pytest

from aqworker import InvalidArgument
from aqworker.cli.options import one_queue, split_names


@pytest.mark.parametrize("given", [["a", "b"], ["a, b"], ['["a","b"]'], ["[a]", "'b'"], ["=a,b"]])
def test_a_list_of_names_is_read_as_typed(given):
    assert split_names(given) == ["a", "b"]


def test_names_that_spaces_separate_are_not_taken_for_one():
    with pytest.raises(InvalidArgument, match="Separate names with commas"):
        split_names(["a b"])


def test_an_option_for_one_queue_takes_exactly_one():
    assert [one_queue(each) for each in ("=a", "a b", '["a,b"]')] == ["a", "a b", "a,b"]
    for given in ("a,b", ""):
        with pytest.raises(InvalidArgument, match="-Q"):
            one_queue(given)
