"""The short form of benchmarks/chaos."""

import pytest

from benchmarks.chaos.run import Plan, run

SHORT = {"tasks": 1000, "workers": 2, "lease": 1}


@pytest.fixture
def chaos(kind, conf, tmp_path, request):
    rabbit = request.getfixturevalue("rabbit_server") if kind == "amqp" else None

    def start(settings=None, **plan):
        settings = {"namespace": conf["namespace"]} | (settings or {})
        return run(Plan(kind, settings=settings, **SHORT | plan), tmp_path, rabbit)

    return start


async def test_no_accepted_task_is_lost_under_every_kind_of_fault(chaos, kind):
    report = await chaos(faults=7 if kind == "sqlite" else 11)
    assert report.findings.accepted >= 1000
    assert (report.findings.lost, report.findings.wrong, report.casualties) == ([], [], [])


async def test_with_no_faults_nothing_runs_twice(chaos):
    findings = (await chaos(faults=0, lease=8)).findings
    assert (findings.sound, findings.duplicated, findings.refused) == (True, 0, 0)


@pytest.mark.on("redis")
async def test_the_checker_fails_when_tasks_are_acknowledged_early(chaos):
    early = {"task_acks_late": False}
    report = await chaos(early, tasks=50, faults=1, kinds=["kill worker"], patience=3)
    assert report.findings.lost
    assert not report.sound
