import json

import pytest

from tests.support.waiting import lines, until


async def test_one_trace_leads_from_the_enqueue_through_retries_steps_and_the_pool(
    conf, start_worker, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPANS", str(file := tmp_path / "spans"))
    from tests.support import traced

    traced.app.conf.update(**conf)
    worker = await start_worker("-c1", app=traced.__name__)
    async with traced.app:
        with traced.tracer.start_as_current_span("request"):
            await traced.fetch.call().then(traced.crunch).enqueue()
        await until(lambda: len(lines(file)) == 8)

    spans = sorted(map(json.loads, lines(file)), key=lambda span: span["start_time"])
    names = {span["context"]["span_id"]: span["name"] for span in spans}
    assert len({span["context"]["trace_id"] for span in spans}) == 1
    assert [(s["name"], names.get(s["parent_id"]), s["status"]["status_code"]) for s in spans] == [
        ("request", None, "UNSET"),
        ("send fetch", "request", "UNSET"),
        ("process fetch", "send fetch", "ERROR"),
        ("process fetch", "send fetch", "UNSET"),
        ("process crunch", "send fetch", "UNSET"),
        ("inner", "process crunch", "UNSET"),
        ("send overrun", "inner", "UNSET"),
        ("process overrun", "send overrun", "ERROR"),
    ]
    first, second, pooled = (span["attributes"] for span in spans[2:5])
    assert (first["error.type"], second["aqworker.attempt"]) == ("ZeroDivisionError", 2)
    assert second["process.pid"] == worker.pid != pooled["process.pid"]


@pytest.mark.on("sqlite")
async def test_a_suspension_is_no_error_and_children_are_in_their_parents_trace(
    conf, start_worker, tmp_path, monkeypatch
):
    def spans():
        return sorted(map(json.loads, lines(file)), key=lambda span: span["start_time"])

    monkeypatch.setenv("SPANS", str(file := tmp_path / "spans"))
    from tests.support import traced

    traced.app.conf.update(**conf)
    await start_worker("-c1", app=traced.__name__)
    async with traced.app:
        await (await traced.parent.enqueue()).result(20)

    names = {span["context"]["span_id"]: span["name"] for span in spans()}
    assert {span["status"]["status_code"] for span in spans()} == {"UNSET"}
    assert [
        (each["name"], names.get(each["parent_id"]), "aqworker.suspended" in each["attributes"])
        for each in spans()
    ] == [
        ("send parent", None, False),
        ("process parent", "send parent", True),
        ("send child", "process parent", False),
        ("process child", "send child", False),
        ("process parent", "send parent", False),
    ]


async def test_a_batchs_span_links_to_the_enqueue_of_each_item(
    conf, start_worker, tmp_path, monkeypatch
):
    monkeypatch.setenv("SPANS", str(file := tmp_path / "spans"))
    from tests.support import traced

    traced.app.conf.update(**conf)
    await start_worker("-c1", app=traced.__name__)
    async with traced.app:
        await traced.record.enqueue(1)
        await (await traced.record.enqueue(2)).result(20)

    *sends, batch = sorted(map(json.loads, lines(file)), key=lambda span: span["start_time"])
    assert batch["attributes"]["messaging.batch.message_count"] == 2
    linked = [link["context"]["span_id"] for link in batch["links"]]
    assert linked == [span["context"]["span_id"] for span in sends]
