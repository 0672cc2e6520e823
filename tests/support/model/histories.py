"""Which histories of runs the manual allows. Each rule yields the ways in which one breaks it."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass

from aqworker.durable import waking
from tests.support.model import scripts as s
from tests.support.model.ledger import Note


@dataclass
class Run:
    call: s.Call
    start: Note
    end: int
    """Where its last note is. A run that was killed may have gone on for longer."""
    how: str = "killed"

    @property
    def attempt(self):
        return self.start.detail

    def __str__(self):
        where = f"notes {self.start.at}-{self.end}"
        return f"{self.call.name} (attempt {self.attempt}, {self.how}, {where})"


class History:
    """The notes of one round."""

    def __init__(self, scenario: s.Scenario, notes: list[Note]):
        self.calls, self.sent, self._notes = scenario.calls, scenario.sent, notes
        self.runs: dict[str, list[Run]] = {}
        self._by_id = {}
        for note in notes:
            if note.kind == "start":
                run = self._by_id[note.run] = Run(self.calls[note.subject], note, note.at)
                self.runs.setdefault(note.subject, []).append(run)
            elif note.kind == "end":
                self.run_of(note).end, self.run_of(note).how = note.at, note.detail
        self.all_runs = sorted(itertools.chain(*self.runs.values()), key=lambda run: run.start.at)
        self._worker_pids = {note.detail for note in self.notes("started")}
        self.sent_twice = set()
        """The calls that are two jobs, since the step that enqueued them was interrupted."""
        self.copied = set(self._may_have_copies())
        self.single = {name: runs for name, runs in self.runs.items() if name not in self.copied}

    def run_of(self, note):
        return self._by_id[note.run]

    def notes(self, *kinds):
        return [note for note in self._notes if note.kind in kinds]

    def spans(self, opening, closing):
        """Yield each opening note, with the place of the next closing note on its subject."""
        for note in self.notes(opening):
            ends = (n.at for n in self.notes(closing) if n.subject == note.subject)
            yield note, next((at for at in ends if at > note.at), math.inf)

    def is_prompt(self, run):
        """A run in a child process notes its start some time after its worker has started it."""
        return run.start.pid in self._worker_pids

    def may_be_lost(self, run, before=math.inf):
        """Whether the run's worker may have gone without storing the run's outcome.

        A cold stop still stores the outcome of a coroutine that has ended. Workers in the test's
        own process have no names, so the stop of any one of them counts.
        """
        has_to_write = run.call.body and run.how != "returned"  # to its journal, before it ends
        ways = ("kill", "cold") if has_to_write or not self.is_prompt(run) else ("kill",)
        return any(
            stop.detail in ways and run.start.at < end and stop.at < before
            for stop, end in self.spans("stopping", "stopped")
            if run.start.worker in ("", stop.subject)
        )

    def is_terminated(self, run):
        ordered = (note for note in self.notes("revoking") if note.detail)
        return any(run.call in s.calls_in(self.sent[note.subject]) for note in ordered)

    def _may_have_copies(self):
        """Yield the calls for which the queue may, by its own rules, have held two messages."""
        enqueued = [note.detail for note in self.notes("enqueue")]
        for name in {name for name in enqueued if enqueued.count(name) > 1}:
            self.sent_twice |= {call.name for call in s.calls_in(self.calls[name])}
        yield from self.sent_twice
        kills = [note.at for note in self.notes("stopping") if note.detail == "kill"]
        for name, runs in self.runs.items():
            first, last, call = runs[0].start, runs[-1].start, self.calls[name]
            suspends = any(isinstance(op, s.Sleep | s.WaitFor | s.Run) for op in call.body)
            # A worker may die between sending a job, or waking it, and noting that it has.
            if kills and kills[0] < last.at and (suspends or call not in self.sent):
                yield name
            # A stall looks the same, once it outlasts the lease of whoever wakes the job.
            if suspends and last.time - first.time > waking.LEASE:
                yield name


def a_job_runs_again_only_for_a_reason(history):
    for runs in history.single.values():
        if runs[0].attempt != 1:
            yield f"{runs[0]} is the first run"
        for last, run in itertools.pairwise(runs):
            allowed = set()
            if last.how == "retried":
                allowed.add(last.attempt + 1)
            if last.how in ("suspended", "put back", "cancelled", "crashed"):
                allowed.add(last.attempt)
            if history.may_be_lost(last, before=run.start.at):
                allowed.add(last.attempt)
            if run.attempt not in allowed or run.start.at < last.end:
                yield f"{run} follows {last}"


def a_run_is_cut_short_only_for_a_reason(history):
    stops = list(history.spans("stopping", "stopped"))
    for run in history.all_runs:
        match run.how:
            case "cancelled":
                has_reason = any(stop.at < run.end < end for stop, end in stops)
                has_reason |= history.is_terminated(run) or run.call.name in history.copied
            case "killed":
                has_reason = history.may_be_lost(run) or history.is_terminated(run)
            case how:
                has_reason = how in ("returned", "retried", "failed", "put back", "suspended")
                has_reason |= how == "crashed"
        if not has_reason:
            yield f"nothing explains the end of {run}"


def a_crashing_task_is_given_up(history):
    for name, runs in history.single.items():
        crashes = [run for run in runs if run.how == "crashed" and not history.may_be_lost(run)]
        if len(crashes) > s.CRASHES:
            yield f"{name} crashed {len(crashes)} processes"


def a_limit_is_never_exceeded(history):
    for key, runs in _by(history.all_runs, lambda call: call.limit_key).items():
        yield from _crowds(runs, s.PERMITS, f"the limit of {key}")


def jobs_with_one_key_take_turns(history):
    """A job keeps its key from its first start to its last end: also between attempts."""
    for key, runs in _by(history.all_runs, _order_key).items():
        yield from _crowds(runs, 1, f"the key {key}")
        turns = [name for name, _ in itertools.groupby(run.call.name for run in runs)]
        for name in {name for name in turns if turns.count(name) > 1}:
            if name in history.single or history.calls[name] in history.sent:
                yield f"{name} lost its turn under the key {key}: {turns}"


def jobs_with_one_key_start_in_their_order(history):
    place = {}
    for note in history.notes("sending"):
        work = history.sent[note.subject]
        for member, call in enumerate(work.parts if isinstance(work, s.Group) else [work]):
            if isinstance(call, s.Call) and (call is work or note.detail == "first"):
                place[call] = (note.at, member)
    for key, runs in _by(history.all_runs, _order_key).items():
        for last, run in itertools.pairwise(run for run in runs if run.call in place):
            if place[run.call] < place[last.call]:
                yield f"{last} overtook {run} under the key {key}"


def jobs_with_one_unique_or_debounce_key_never_overlap(history):
    """A resumed job has neither key."""
    if history.notes("mended"):
        return
    for key, runs in _by(itertools.chain(*history.single.values()), shared_key).items():
        yield from _crowds(runs, 1, f"the key {key}")


def a_revoked_job_does_not_start(history):
    for note in history.notes("reads as revoked"):
        for run in history.all_runs:
            if run.call is history.sent[note.subject] and run.start.at > note.at:
                yield f"{run} started after its job read as revoked, at note {note.at}"
    for note in history.notes("all know of the revocation"):
        reached = set(s.calls_in(history.sent[note.subject], attached=True))
        for run in history.all_runs:
            if run.call in reached and run.start.at > note.at and history.is_prompt(run):
                yield f"{run} started after job {note.subject} was revoked, at note {note.at}"


def a_paused_queue_starts_nothing(history):
    for pause, end in history.spans("paused", "unpausing"):
        for run in filter(history.is_prompt, history.all_runs):
            if run.call.queue == pause.subject and pause.at < run.start.at < end:
                yield f"{run} started during the pause from note {pause.at}"


def a_finished_step_is_never_repeated(history, earlier):
    """This rule spans both rounds, since a resumed job keeps its steps."""
    stored = {}
    for each in (*earlier, history):
        for note in each.notes("effect", "stored"):
            step, token = note.detail
            if any(note.subject in one.sent_twice for one in (*earlier, history)):
                continue
            if note.kind == "stored" and stored.setdefault(step, note).detail != [step, token]:
                yield f"{step} gave another result at note {note.at}"
            is_late = step in stored and each.run_of(note).start.at > stored[step].at
            if note.kind == "effect" and is_late:
                yield f"{step} ran again at note {note.at}"


RULES = [
    a_job_runs_again_only_for_a_reason,
    a_run_is_cut_short_only_for_a_reason,
    a_crashing_task_is_given_up,
    a_limit_is_never_exceeded,
    jobs_with_one_key_take_turns,
    jobs_with_one_key_start_in_their_order,
    jobs_with_one_unique_or_debounce_key_never_overlap,
    a_revoked_job_does_not_start,
    a_paused_queue_starts_nothing,
]


def breaches(history, earlier):
    for rule in RULES:
        yield from (f"{rule.__name__}: {breach}" for breach in rule(history))
    yield from a_finished_step_is_never_repeated(history, earlier)


def _order_key(call):
    return call.ordered_by and (call.queue, call.ordered_by)


def shared_key(call):
    """These keys count within one task."""
    key = call.unique or call.debounce
    return key and (key, call.in_pool, call.limit_key)


def _by(runs, key_of):
    found = defaultdict(list)
    for run in runs:
        if key := key_of(run.call):
            found[key].append(run)
    return found


def _crowds(runs, most, what):
    for run in runs:
        beside = [other for other in runs if other.start.at < run.start.at < other.end]
        if len(beside) >= most:
            yield f"{run} ran beside {', '.join(map(str, beside))}, under {what}"
