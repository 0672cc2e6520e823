import time

from hypothesis import given, settings
from hypothesis import strategies as st

from aqworker import State


def event(type, timestamp=1.0, uuid="j", **fields):
    common = {"hostname": "w1", "pid": 1, "clock": 1, "name": "add", "retries": 0, "sent": 0.5}
    return common | {"type": f"task-{type}", "uuid": uuid, "timestamp": timestamp} | fields


def fold(events, **limits):
    state = State(**limits)
    for each in events:
        state.event(each)
    return state


ENDINGS = {
    "SUCCESS": {"type": "succeeded", "result": "3", "runtime": 0.5},
    "FAILURE": {"type": "failed", "exception": "last", "traceback": "trace"},
    "REVOKED": {"type": "revoked", "terminated": True},
    "REJECTED": {"type": "rejected", "requeue": False},
    "STARTED": {"type": "progress", "progress": {"done": 99}},
}


@st.composite
def lives(draw):
    """A job's events, from hosts whose clocks disagree, and the state that it ends in."""
    skews = {host: draw(st.integers(0, 600)) for host in ("sender", "w1", "w2")}
    events, hosts = [], st.sampled_from(["w1", "w2"])

    def add(host, type, retries, **fields):
        at = len(events)
        fields |= {"hostname": host, "retries": retries, "clock": at}
        events.append(event(type, at + skews[host], **fields))

    add("sender", "sent", 0, args="(1, 2)", queue="default")
    last = draw(st.integers(0, 3))
    for retries in range(last + 1):
        host = draw(hosts)
        for setback in draw(st.lists(st.sampled_from(["released", "rejected"]), max_size=2)):
            add(host, "received", retries, args="(1, 2)", queue="default")
            add(host, setback, retries, requeue=setback == "rejected")
            host = draw(hosts)
        add(host, "received", retries, args="(1, 2)", queue="default")
        add(host, "started", retries, pid=retries)
        add(host, "progress", retries, progress={"done": retries})
        if retries < last:
            add(host, "retried", retries, exception=f"try {retries}", traceback="earlier")
    ending = draw(st.sampled_from(list(ENDINGS)))
    add(host, retries=last, **ENDINGS[ending])
    if draw(st.booleans()):  # an earlier job with the same id
        events.append(event("failed", 10**6, sent=0.1, exception="of another job"))
    return events, ending, host, last


@settings(max_examples=150)
@given(lives(), st.data())
def test_a_task_ends_the_same_in_whatever_order_its_events_arrive(life, data):
    events, ending, host, retries = life
    repeats = data.draw(st.lists(st.sampled_from(events), max_size=3))
    shuffled = data.draw(st.permutations(events + repeats))
    task = fold(shuffled).tasks["j"]
    assert task.as_dict() == fold(events).tasks["j"].as_dict()
    assert (task.state, task.hostname, task.retries, task.args) == (ending, host, retries, "(1, 2)")
    assert task.exception != "of another job"


def test_a_flood_of_successes_pushes_out_neither_failures_nor_long_runs():
    flood = [event("succeeded", uuid=f"s{number}") for number in range(500)]
    state = fold([event("failed", uuid="f"), event("started", uuid="r"), *flood], max_tasks=10)
    assert list(state.tasks) == ["f", "r", *(f"s{number}" for number in range(492, 500))]
    assert state.event_count == 502


def test_a_job_waits_and_wakes_whatever_the_clocks_of_its_workers():
    awaited = [{"kind": "signal", "name": "paid"}]
    life = [
        (event("started", 900), "STARTED"),
        (event("suspended", 901, waiting_for=awaited), "WAITING"),
        (event("received", 902, hostname="stale"), "WAITING"),
        (event("started", 5, hostname="w2", turn=1), "STARTED"),
        (event("suspended", 6, hostname="w2", turn=1, waiting_for=awaited), "WAITING"),
        (event("released", 1, hostname="w3", turn=2), "PENDING"),
    ]
    for count, (_, state) in enumerate(life, 1):
        events = [each for each, _ in life[:count]]
        for task in (fold(events).tasks["j"], fold(events[::-1]).tasks["j"]):
            assert (task.state, bool(task.waiting_for)) == (state, state == "WAITING")


def test_a_flood_of_waiting_jobs_pushes_out_no_running_one():
    flood = [event("suspended", uuid=f"w{number}") for number in range(50)]
    state = fold([event("started", uuid="r"), *flood], max_tasks=3)
    assert [task.uuid for task in state.unfinished_tasks()] == ["r", "w48", "w49"]


def test_a_worker_is_offline_once_it_says_so_or_its_heartbeats_stop():
    def beat(hostname, type="worker-heartbeat", timestamp=1, ago=0):
        fields = {"freq": 2, "local_received": time.time() - ago}
        return {"type": type, "hostname": hostname, "timestamp": timestamp} | fields

    late_news = [beat("left", "worker-offline", 2), beat("left")]
    state = fold([beat("gone"), beat("live"), beat("dead", ago=7), *late_news], max_workers=3)
    assert {name: worker.alive for name, worker in state.workers.items()} == {
        "live": True,
        "dead": False,
        "left": False,
    }


def test_malformed_events_are_only_counted():
    odd = [{}, {"type": []}, event("exploded"), event("started", "noon"), event("started", uuid=7)]
    state = fold(odd)
    assert (state.event_count, state.tasks, state.workers) == (5, {}, {})
