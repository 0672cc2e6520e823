import pytest

from aqworker import InvalidArgument
from aqworker.cli.options import one_queue, split_names, split_short_options
from tests.support import processes


@pytest.mark.parametrize("given", [["a", "b"], ["a, b"], ['["a","b"]'], ["[a]", "'b'"]])
def test_a_list_of_names_is_read_as_typed(given):
    assert split_names(given) == ["a", "b"]


def test_names_that_spaces_separate_are_not_taken_for_one():
    with pytest.raises(InvalidArgument, match="Separate names with commas"):
        split_names(["a b"])


def test_an_option_for_one_queue_takes_exactly_one():
    assert [one_queue(each) for each in ("a", "a b", '["a,b"]')] == ["a", "a b", "a,b"]
    for given in ("a,b", ""):
        with pytest.raises(InvalidArgument, match="-Q"):
            one_queue(given)


def test_a_short_option_may_be_joined_to_its_value_by_an_equals_sign():
    words = ["-Q=a,b", "-f=a=b", "--pool=solo", "n=1", "--", "-x=1"]
    assert split_short_options(words) == ["-Q", "a,b", "-f", "a=b", *words[2:]]


@pytest.mark.slow
@pytest.mark.on("sqlite")
async def test_the_command_takes_no_equals_sign_for_part_of_a_value(cli):
    await cli(f"-A={processes.SAMPLE}", "call", "add", "-a=[1, 2]", "-Q=mail")
    assert (await cli(f"-A={processes.SAMPLE}", "queues", "-Q=mail")).stdout.split().count("mail")
