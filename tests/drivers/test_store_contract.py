"""What every store driver must do."""

import asyncio

import pytest

from aqworker.drivers.store import Entry, JoinTerms, Space
from tests.support.drivers import Ear
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite", "redis", "postgres")


@pytest.fixture
async def store(make_backend):
    return make_backend().store


def entry(body, *, id="job", token="", step=1, final=False, ttl=60):
    return Entry(id, token, step, final, ttl, body)


@pytest.mark.parametrize("body", [b"plain", b"two\nlines \xff\x00", b"x" * 100_000], ids=len)
async def test_an_entry_is_read_as_it_was_written(store, body):
    assert await store.read("{é} *") is None
    await store.write([entry(body, id="{é} *")])
    assert await store.read("{é} *") == body


async def test_equal_ids_in_different_spaces_have_nothing_in_common(store):
    for space in Space:
        assert await store.claim(Entry("id", "", 1, False, 60, b"", space=space)) is None
    await store.write([Entry("id", "", 2, False, 60, s.name.encode(), space=s) for s in Space])
    assert [await store.read("id", space) for space in Space] == [s.name.encode() for s in Space]


async def test_only_a_final_entry_with_the_token_is_overwritten_and_it_stays_final(store):
    ended = [entry(b"old", id=id, token="a", final=True) for id in ("ended", "other")]
    await store.write([*ended, entry(b"old", id="open", token="a")])
    wanted = {"ended": "a", "other": "b", "open": "a", "absent": "a"}
    await store.overwrite([(token, id, b"new") for id, token in wanted.items()])
    await store.write(ended)
    assert [await store.read(id) for id in wanted] == [b"new", b"old", b"old", None]
    assert 0 < await store.time_left("ended") <= 60


async def test_a_job_never_goes_back_a_step(store):
    await store.write([entry(b"third", step=3), entry(b"second", step=2)])
    assert await store.read("job") == b"third"
    await store.write([entry(b"third again", step=3)])
    assert await store.read("job") == b"third again"


async def test_new_and_known_entries_in_one_write_each_get_their_own_lifetime(store):
    await store.write([entry(b"running", id="known", step=2, ttl=4000)])
    lifetimes = {"first": 1000, "known": 9000, "second": 3000, "third": 2000}
    await store.write([entry(b"new", id=id, ttl=ttl) for id, ttl in lifetimes.items()])
    assert [await store.read(id) for id in lifetimes] == [b"new", b"running", b"new", b"new"]
    assert [round(await store.time_left(id), -3) for id in lifetimes] == [1000, 4000, 3000, 2000]


async def test_the_first_final_entry_stands_whatever_its_step(store):
    await store.write([entry(b"running", step=9), entry(b"ended", step=2, final=True)])
    await store.write([entry(b"later", step=20, final=True), entry(b"running", step=20)])
    assert await store.read("job") == b"ended"


async def test_an_id_can_be_claimed_only_when_its_job_has_ended(store):
    assert await store.claim(entry(b"first", token="a1", step=0)) is None
    assert await store.claim(entry(b"second", token="b2")) == 0
    await store.write([entry(b"done", token="a1", final=True)])
    assert await store.claim(entry(b"second", token="b2")) is None
    await store.write([entry(b"stale", token="a1", step=5, final=True)])
    assert await store.read("job") == b"second"


@pytest.mark.parametrize(("token", "answer", "kept"), [("a1", 7, b"done"), ("", None, b"again")])
async def test_a_claim_does_not_reopen_the_ended_job_with_its_own_token(store, token, answer, kept):
    await store.write([entry(b"done", token=token, step=7, final=True)])
    assert await store.claim(entry(b"again", token=token, step=0)) == answer
    assert await store.read("job") == kept


async def test_an_ended_job_that_has_expired_does_not_keep_its_id_from_its_own_token(store):
    await store.write([entry(b"done", token="a1", final=True, ttl=0.01)])

    async def claimed():
        return await store.claim(entry(b"again", token="a1")) is None

    await until(claimed)


async def test_a_step_can_be_as_large_as_two_to_the_fortieth(store):
    token = "f" * 32
    assert await store.claim(entry(b"first", token=token, step=2**40 - 1)) is None
    await store.write([entry(b"last", token=token, step=2**40)])
    await store.write([entry(b"late", token=token, step=2**40 - 1)])
    assert await store.claim(entry(b"rival", token="b2")) == 2**40
    assert await store.read("job") == b"last"
    await store.write([entry(b"done", token=token, step=2**40, final=True)])
    assert await store.claim(entry(b"again", token=token)) == 2**40


async def test_one_of_many_racing_claims_wins(make_backend):
    stores = [make_backend().store for _ in range(4)]
    claims = [store.claim(entry(b"x", token=f"{n:x}")) for n, store in enumerate(stores * 10)]
    assert (await asyncio.gather(*claims)).count(None) == 1


async def test_an_entry_expires_and_frees_its_id(store):
    await store.write([entry(b"brief", token="a1", ttl=0.05)])

    async def gone():
        return await store.read("job") is None

    await until(gone)
    await store.write([entry(b"new", token="b2", step=0)])
    assert await store.read("job") == b"new"


async def test_a_follower_hears_of_changes_to_its_own_id(store, make_backend):
    mine, other = Ear(), Ear()
    await store.write([entry(b"pending")])
    store.follow("job", mine)
    store.follow("other", other)
    await until(lambda: mine.listening and other.listening)
    await make_backend().store.write([entry(b"news")])
    await until(lambda: mine.heard)
    assert mine.heard in ([b"news"], [b""])
    assert other.heard == []


async def test_a_revocation_is_only_lengthened_by_revoking_and_only_shortened_by_lapsing(store):
    await store.revoke({"long": 3600, "short": 60})
    await store.revoke({"long": 1})
    await store.let_lapse(["short", "never revoked"], 600)
    assert await store.revocations(10) == pytest.approx({"long": 3600, "short": 60}, abs=30)
    assert list(await store.revocations(1)) == ["long"]

    await store.let_lapse(["long"], 0.01)

    async def lapsed():
        return await store.revoked_among(["long", "short", "never revoked"]) == {"short"}

    await until(lapsed)
    assert list(await store.revocations(10)) == ["short"]


async def test_a_join_counts_each_member_once_and_has_one_closer(store):
    terms = JoinTerms(expected=3, max_bytes=5, open_ttl=60, closed_ttl=60)
    arrivals = [("2", b"cc"), ("2", b"again"), ("1", b"bb"), ("0", b"aa"), ("1", b"bb"), ("0", b"")]
    answers = [await store.join("group", member, result, terms) for member, result in arrivals]
    assert [each.closed for each in answers] == [False, False, False, True, False, True]
    assert [each[1:3] for each in answers] == [(1, 2), (1, 2), (2, 4), (3, 6), (3, 6), (3, 6)]
    assert await store.joined("group") == {"2": b"cc", "1": b"bb", "0": b""}


async def test_prolonging_lengthens_the_lives_of_entries_but_makes_none(store):
    lifetimes = {"open": 60, "ended": 60, "long": 9000, "expired": 0.001}
    await store.write(
        [entry(b"x", id=id, final=id == "ended", ttl=t) for id, t in lifetimes.items()]
    )
    await store.write([Entry("open", "", 1, False, 60, b"x", space=Space.FAN_IN)])

    async def has_expired():
        return await store.read("expired") is None

    await until(has_expired)
    ids = [*lifetimes, "absent"]
    await store.prolong(3000, [(Space.JOB, id) for id in ids])
    await store.prolong(6000, [(Space.FAN_IN, "open")])
    left = [await store.time_left(id) for id in ids]
    assert left == pytest.approx([3000, 3000, 9000, 0, 0], abs=50)


@pytest.mark.parametrize(("closed_ttl", "left_when_closed"), [(100, 100), (200, 3000)])
async def test_a_prolonged_join_keeps_its_lifetime_until_it_closes(
    store, closed_ttl, left_when_closed
):
    terms = JoinTerms(expected=3, max_bytes=99, open_ttl=200, closed_ttl=closed_ttl)
    assert (await store.join("begun", "0", b"a", terms)).ttl == pytest.approx(200, abs=50)
    for ttl in (3000, 10):
        await store.prolong(ttl, [], ["begun", "new"])
    assert [await store.joined(key) for key in ("begun", "new")] == [{"0": b"a"}, {}]
    for key in ("begun", "new"):
        counts = [await store.join(key, member, b"a", terms) for member in "012"]
        assert [each.closed for each in counts] == [False, False, True]
        assert [each.ttl for each in counts] == pytest.approx(
            [3000, 3000, left_when_closed], abs=50
        )


async def test_an_id_or_a_queue_can_have_any_character(store):
    name = "a'\0\\%: ü☃"
    job = entry(b"body", id=name, token="a1")
    assert await store.claim(job) is None
    await store.list_claim(name, job)
    await store.revoke({name: 60})
    await store.join(name, name, b"result", JoinTerms(1, 100, 60, 60))
    assert (await store.read(name), await store.claims(name)) == (b"body", [("a1", name)])
    assert await store.revoked_among([name]) == {name}
    assert await store.joined(name) == {name: b"result"}


async def test_a_queue_is_paused_in_one_namespace_until_it_is_resumed(store, make_backend):
    odd = "{é} *'\0"
    assert [await store.set_paused(each, True) for each in ("a", odd, "a")] == [True, True, False]
    assert await make_backend().store.paused_queues() == {"a", odd}
    assert await make_backend(namespace="other").store.paused_queues() == set()
    assert [await store.set_paused(each, False) for each in (odd, odd)] == [True, False]
    assert await store.paused_queues() == {"a"}
