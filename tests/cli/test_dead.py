"""`aqworker dead`."""

import asyncio
import json

import pytest

from aqworker.drivers.broker import Lane
from tests.support.dashboard import client_of
from tests.support.drivers import publish
from tests.support.letters import bury, letter
from tests.support.waiting import until_letters, until_stats

DEFAULT = Lane("default", "inline")

ESCAPES = "\x1b[2J[bold]\x07\r"


async def test_dead_letters_are_listed_shown_replayed_and_discarded_as_text(cli, sample):
    async with sample.app.worker(worker_concurrency=1, worker_coroutines=1):
        first = await sample.fail.enqueue(ESCAPES)
        await sample.fail.options(id=f"id{ESCAPES}").enqueue()
        await until_letters(sample.app, 2)

    listing = (await cli("dead", "list")).stdout
    shown = (await cli("dead", "show", first.id)).stdout
    assert first.id in listing
    assert "raise ValueError(text)" in shown
    for output in (listing, shown):
        assert "[bold]" in output
        assert not set("\x1b\x07\r") & set(output)
    assert json.loads((await cli("dead", "show", first.id, "-j")).stdout)["args"] == [ESCAPES]

    await cli("dead", "replay", first.id)
    await until_stats(sample.app, ready=1, dead=1)
    assert "Discarded 1 dead letter." in (await cli("dead", "discard", "--all", "-f")).stdout
    await until_stats(sample.app, ready=1, dead=0)


@pytest.mark.on("sqlite", also=["postgres"])
async def test_the_command_line_and_the_dashboard_take_a_letter_by_its_key(app, broker, cli):
    await bury(broker, *(letter("nightly", [number]) for number in range(3)))
    refused = await cli("dead", "discard", "nightly", status=2)
    async with client_of(app) as client:
        first, second, third = [each["key"] for each in (await client.get("/api/dead")).json()]
        await client.post("/api/dead/discard", json={"id": second, "queue": "default"})
    assert second in refused.stderr
    await cli("dead", "replay", first)
    assert [each.key for each in await app.dead_letters.list()] == [third]


@pytest.mark.on("sqlite")
async def test_letters_are_grouped_searched_and_acted_on_by_filter(app, broker, cli):
    declined = [letter(f"job-{n}", [f"sku-{n}"], error=f"order {n} declined") for n in range(3)]
    await bury(broker, *declined, letter("other"), letter("kept", task="keep"))
    groups, newest, empty = await asyncio.gather(
        cli("dead", "groups", "-j"),
        cli("dead", "list", "--newest", "--search", "SKU", "--limit", "2"),
        cli("dead", "discard", "--task", "", "-f", status=2),
    )
    group = json.loads(groups.stdout)[0]
    assert (group["error"], group["count"]) == ("ValueError: order … declined", 3)
    assert "('sku-2',)" in newest.stdout.splitlines()[1]
    assert ("1 to 2 of 3" in newest.stderr, "task is empty" in empty.stderr) == (True, True)

    assert "Replayed 3" in (await cli("dead", "replay", "--group", group["id"])).stderr
    await cli("dead", "discard", "--task", "job", "-f")
    assert [each.id for each in await app.dead_letters.list()] == ["kept"]


@pytest.mark.on("sqlite")
async def test_hidden_arguments_and_secrets_are_shown_only_when_asked(app, broker, cli):
    @app.task(name="login", hide_arguments=True)
    async def login(password: str) -> None:
        raise PermissionError(f"{password!r} is wrong")

    async with app.worker():
        hidden = await login.enqueue("hunter2")
        await publish(broker, b'{"v": 2, "args": ["hunter2"]}', lane=DEFAULT)
        (garbled,) = [each for each in await until_letters(app, 2) if each.task is None]
    tagged = {"$": "object", "secret": True, "class": "pydantic:SecretStr"}
    nested = {"user": "ann", "password": tagged | {"v": "hunter2"}}
    await bury(broker, letter("nested", [nested]))

    asked = [("list",), ("list", "-j"), ("show", hidden.id), ("show", garbled.id, "-j")]
    asked += [("show", "nested", "-j"), ("show", hidden.id, "--reveal", "-j")]
    *guarded, revealed = await asyncio.gather(*(cli("dead", *words) for words in asked))
    assert [done.stdout for done in guarded if "hunter2" in done.stdout] == []
    assert json.loads(guarded[-1].stdout)["args"] == [{"user": "ann", "password": "<hidden>"}]
    assert json.loads(revealed.stdout)["args"] == ["hunter2"]

    await bury(broker, letter("by-name", ["hunter2"], task="login"))
    async with client_of(app) as client:
        listed = await client.get("/api/dead")
    assert (len(listed.json()), "hunter2" in listed.text) == (4, False)
