"""`aqworker status`, `inspect` and `control`."""

import json

import pytest

from aqworker import TaskRevoked
from tests.support.processes import SAMPLE
from tests.support.waiting import lines, until


def table(done):
    return [line.split() for line in done.stdout.splitlines()]


async def test_status_inspect_and_control(cli, sample, start_worker, log, gate):
    assert "no worker replied" in (await cli("status", status=69)).stderr
    worker = await start_worker("-n", "w1@x", "-c", 1)
    job = await sample.hold.options(stamps={"batch": 7}).enqueue(log, gate)
    await until(lambda: lines(log))
    patient = ["-t", "20s"]

    assert table(await cli("status", *patient))[:2] == [["node", "status"], ["w1@x", "online"]]
    headings, row = table(await cli("inspect", "active", *patient))
    assert headings == ["node", "id", "name", "queue", "pid", "arguments"]
    assert row[:5] == ["w1@x", job.id, "hold", "default", str(worker.pid)]
    stats = await cli("inspect", *patient, "-d", "w1@x,w2@x", "stats", "--json")
    assert (json.loads(stats.stdout)["w1@x"]["total"], stats.stderr) == (
        {"hold": 1},
        "No reply from w2@x.\n",
    )

    await cli(
        "control",
        "revoke_by_stamped_header",
        "batch=7",
        "--terminate",
        "--signal",
        "KILL",
        *patient,
    )
    with pytest.raises(TaskRevoked):
        await job.result(20)
    assert (
        "unknown task"
        in (await cli("control", "rate_limit", "nope", "1/s", *patient, status=1)).stdout
    )

    await cli("-A", SAMPLE, "control", "increase_prefetch_count", "3", *patient)
    custom = await cli("inspect", "current_prefetch_count", "-A", SAMPLE, *patient)
    assert table(custom)[1] == ["w1@x", "prefetch_count", "7"]

    added = await cli("control", "add_consumer", "a,", "b,c", "-d", "w1@x,w2@x", *patient)
    assert "add consumer a; add consumer b; add consumer c" in added.stdout
    assert added.stderr.startswith("No reply from w2@x. The command may still take effect")


@pytest.mark.on("sqlite")
async def test_help_comes_from_the_declarations(cli):
    listing = (await cli("-A", SAMPLE, "control", "--help")).stdout
    assert "  increase_prefetch_count [N]\n      Hold more tasks." in listing
    assert "revoke TASK_ID... [--terminate] [--signal SIGNAL]\n" in listing
    assert "_lifetimes" not in listing.lower()
    assert "query_task IDS..." in (await cli("inspect", "query_task", "-h")).stdout


@pytest.mark.on("sqlite")
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("inspect actve", "Did you mean 'active'"),
        ("inspect shutdown", "use `aqworker control shutdown`"),
        ("control rate_limit add", "RATE_LIMIT is missing"),
        ("control pool_grow many", "N must be int"),
        ("control shutdown now", "'now' is extra"),
        ("control revoke a --termnate", "Did you mean '--terminate'"),
        ("control revoke_by_stamped_headers batch", "takes key=value"),
        ("control revoke a -T", "has no option -T"),
        ("status -t soon", "timeout must be a duration"),
    ],
)
async def test_bad_usage_is_named(cli, words, cause):
    (line,) = (await cli(*words.split(), status=2)).stderr.splitlines()
    assert cause in line


@pytest.mark.on("redis", also=["postgres"])
async def test_a_credential_provider_in_the_working_directory_needs_no_app(
    cli, conf, kind, tmp_path
):
    user = "default" if kind == "redis" else "postgres"
    (tmp_path / "logins.py").write_text(f"def fetch():\n    return {user!r}, 'any'\n")
    conf["broker_credentials"] = "logins:fetch"
    assert "default" in (await cli("queues")).stdout
