"""What every store driver must do."""

import asyncio

import pytest

from aqworker.drivers.gates import Gate, Ticket, Waiter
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
    assert [each[1:] for each in answers] == [(1, 2), (1, 2), (2, 4), (3, 6), (3, 6), (3, 6)]
    assert await store.joined("group") == {"2": b"cc", "1": b"bb", "0": b""}


async def test_a_gate_passes_permits_to_its_waiters_in_order(store):
    gates, gate = store.gates, Gate("key", 1)
    first, second = Ticket("späť q", "a b"), Ticket("späť q", "c")
    await gates.take_lease(lambda: None)
    assert await gates.acquire(gate, "holder", None)
    assert not await gates.acquire(gate, "late", None)
    assert await gates.acquire(Gate("other key", 1), "late", None)
    await gates.park(gate, second, 2.0, b"second\n")
    await gates.park(gate, first, 1.0, b"first")
    assert (await gates.wake(None, 60), await gates.count("späť q")) == ([], 2)

    await gates.release("key", "holder")
    assert not await gates.acquire(gate, "newcomer", None)
    assert await gates.wake(["key"], 0.05) == [Waiter("key", first, b"first")]
    (again,) = await until(lambda: gates.wake(None, 60))  # it was never unparked
    await gates.unpark([again])
    assert (again.ticket, await gates.wake(["key"], 60)) == (first, [])

    assert await gates.acquire(gate, "first-run", first)
    assert set(await gates.held()) == {("key", "first-run"), ("other key", "late")}
    await gates.release("key", "first-run")
    assert await gates.purge("späť q") == [b"second\n"]
    assert await gates.acquire(gate, "newcomer", None)


async def test_turns_under_a_rate_are_an_interval_apart(store):
    turns = [await store.gates.take_turn("key", 100, False, 0.1) for _ in range(3)]
    assert [turn.taken for turn in turns] == [True, False, False]
    assert [turn.delay for turn in turns] == pytest.approx([0, 100, 200], abs=20)
    assert not (await store.gates.take_turn("key", 100, True, 0.1)).taken


async def test_an_id_or_a_queue_can_have_any_character(store):
    name, gates, gate = "a'\0\\%: ü☃", store.gates, Gate("key", 1)
    job, ticket = entry(b"body", id=name, token="a1"), Ticket(name, name)
    assert await store.claim(job) is None
    await store.list_claim(name, job)
    await store.revoke({name: 60})
    await store.join(name, name, b"result", JoinTerms(1, 100, 60, 60))
    assert (await store.read(name), await store.claims(name)) == (b"body", [("a1", name)])
    assert await store.revoked_among([name]) == {name}
    assert await store.joined(name) == {name: b"result"}

    await gates.take_lease(lambda: None)
    await gates.park(gate, ticket, 0, b"payload")
    assert await gates.wake(["key"], 60) == [Waiter("key", ticket, b"payload")]
    assert await gates.acquire(gate, "holder", ticket)
    assert await gates.count(name) == 0
