import pytest

from aqworker.formats.message import Undecodable
from aqworker.formats.outline import decode_outline

OUTLINE = (
    b'{"v":1,"seed":"[]","sent":0,"result_expires":1,"shape":{"type":"group",'
    b'"kinds":[[{"type":"call","task":"a","queue":"q"},1]],"runs":[%b]}}'
)


@pytest.mark.parametrize("run", [b"[1,2]", b"[-1,2]", b"[0,-2]"])
def test_a_group_whose_members_cannot_be_listed_is_undecodable(run):
    assert len([*decode_outline(OUTLINE % b"[0,2]").shape.members()]) == 2
    with pytest.raises(Undecodable, match="a group has a run"):
        decode_outline(OUTLINE % run)
