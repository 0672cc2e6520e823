"""A scenario from a seed.

Each seed leaves out some features, so that the others meet more often and in calmer company.

No scenario can deadlock. A job waits only for jobs that are deeper than itself, and keys of
different depths differ. Whatever would wait for ever is revoked, and every pause is ended.
"""

import itertools
import random
from dataclasses import replace

from tests.support.model import scripts as s

_FEATURES = (
    *("retry", "failure", "revoke", "replace", "limit", "order", "fair", "workflow", "await"),
    *("durable", "signal", "unique", "debounce", "pause", "countdown", "pool"),
)
_JOBS = 24
_BURSTS = {5: "limit", 11: "order", 17: "speed"}
_MAX_DEPTH = 2


def scenario(seed: int, *, kills: bool = False) -> s.Scenario:
    return _Generator(seed, kills).scenario()


class _Generator:
    def __init__(self, seed, kills):
        self._seed, self._kills = seed, kills
        self._rng = rng = random.Random(seed)
        self._features = {each for each in _FEATURES if rng.random() < 0.7}
        if rng.random() < 0.5:  # its processes take most of a scenario's time
            self._features.discard("pool")
        self._slots = tuple(rng.choice([1, 2, 4, 20]) for _ in range(rng.choice([1, 2, 2, 3])))
        self._numbers = itertools.count()

    def scenario(self):
        first, second = [], []
        for job in range(_JOBS):
            work = self._burst(_BURSTS[job]) if job in _BURSTS else self._top_level()
            first.append((job, [s.Send(job, work)]))
            first += [(job + self._rng.expovariate(0.3), each) for each in self._upon(job, work)]
            second.append((job, [s.Resume(job, by_letter=self._rng.random() < 0.3)]))
        sent = [step.work for _, steps in first for step in steps if isinstance(step, s.Send)]
        rounds = [self._with_operators(each, sent) for each in (first, second)]
        return s.Scenario(self._seed, self._kills, self._slots, tuple(rounds))

    def _has(self, feature, chance):
        return feature in self._features and self._rng.random() < chance

    def _name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def _key(self, feature, chance, depth):
        return f"{self._rng.choice('aab')}{depth}" if self._has(feature, chance) else None

    def _upon(self, job, work):
        """Yield runs of steps that follow a job's enqueue."""
        calls = list(s.calls_in(work))
        is_stuck = any(call.never_due for call in calls)
        for op in (op for call in calls for op in call.body):
            if isinstance(op, s.WaitFor) and not op.times_out:
                if self._has("revoke", 0.3):
                    is_stuck = True
                else:
                    yield [s.Signal(job, op.name)]
        if is_stuck or self._has("revoke", 0.4 if isinstance(work, s.Chain) else 0.15):
            linger = [s.Linger(self._rng.choice(calls).name)] * self._rng.randint(0, 1)
            yield [*linger, s.Revoke(job, terminate=self._rng.random() < 0.4)]

    def _with_operators(self, timed, sent):
        rng = self._rng
        for _ in range(rng.randint(1, 3) * (self._kills or "replace" in self._features)):
            job = rng.randrange(_JOBS)
            how = rng.choice(["warm", "cold", *["kill"] * 6 * self._kills])
            linger = s.Linger(rng.choice(list(s.calls_in(sent[job]))).name)
            timed.append((job + 0.5, [linger, s.Replace(rng.randrange(len(self._slots)), how)]))
        for queue in s.QUEUES:
            if self._has("pause", 0.5):
                at = rng.uniform(0, _JOBS)
                timed += [(at, [s.Pause(queue)]), (at + rng.uniform(1, 8), [s.Unpause(queue)])]
        return [step for _, steps in sorted(timed, key=lambda each: each[0]) for step in steps]

    def _burst(self, feature):
        """Many calls at once: to press on a feature, or so short that workers take them in bulk."""
        in_pool, queue = self._has("pool", 0.8), self._rng.choice(s.QUEUES)
        pressure = {"limit": {"limit_key": "depth0", "nap": 0.08}, "order": {"ordered_by": "a0"}}
        alike = pressure[feature] if feature in self._features else {}
        calls = [
            s.Call(self._name("c"), queue, in_pool, trouble=trouble, **alike)
            for _ in range(40 if feature == "speed" else 5)
            for trouble in [self._trouble(in_pool) if self._rng.random() < 0.2 else None]
        ]
        return s.Group(tuple(calls), return_exceptions=self._rng.random() < 0.5)

    def _top_level(self):
        if self._has("unique", 0.15):
            return replace(self._call(0), queue=s.QUEUES[0], unique="u")
        if self._has("debounce", 0.15):
            call = replace(self._call(0), queue=s.QUEUES[0], ordered_by=None, countdown=None)
            return replace(call, debounce="d")
        work = self._work(0, hears=True)
        if isinstance(work, s.Call) and work.ordered_by and self._has("revoke", 0.1):
            return replace(work, countdown=3600)
        return work

    def _work(self, depth, hears=False):
        """`hears` is for work whose steps a signal to the top-level job reaches."""
        if not self._has("workflow", 0.4):
            return self._call(depth, hears)
        return self._chain(depth, hears) if self._rng.random() < 0.65 else self._group(depth)

    def _chain(self, depth, hears=False, nested=False):
        parts = [
            self._group(depth, nested) if self._rng.random() < 0.3 else self._call(depth, hears)
            for _ in range(self._rng.randint(2, 3))
        ]
        on_error = self._rng.random() < 0.3 and s.Call(self._name("e"), s.QUEUES[0])
        return s.Chain(tuple(parts), on_error or None)

    def _group(self, depth, nested=False):
        parts = [
            self._chain(depth, nested=True)
            if not nested and self._rng.random() < 0.2
            else self._call(depth)
            for _ in range(self._rng.randint(1, 3))
        ]
        return s.Group(tuple(parts), return_exceptions=self._rng.random() < 0.3)

    def _call(self, depth, hears=False):
        rng, in_pool = self._rng, self._has("pool", 0.3)
        return s.Call(
            self._name("c"),
            rng.choice(s.QUEUES),
            in_pool,
            body=() if in_pool else tuple(self._body(depth, hears)),
            nap=rng.choice([0, 0, 0.005, 0.02, 0.08]),
            trouble=self._trouble(in_pool),
            limit_key=f"depth{depth}" if self._has("limit", 0.35) else None,
            ordered_by=self._key("order", 0.35, depth),
            fair_by=self._key("fair", 0.15, depth),
            countdown=0.03 if self._has("countdown", 0.1) else None,
        )

    def _body(self, depth, hears):
        rarer, may_nest = 1 / (1 + 2 * depth), depth < _MAX_DEPTH
        for _ in range(2):
            if self._has("durable", 0.2):
                yield s.Step(self._name("step"))
            if self._has("durable", 0.08):
                yield s.Sleep(self._name("sleep"))
            if self._has("signal", 0.12 if hears else 0.02):
                yield s.WaitFor(self._name("signal"), not hears or self._rng.random() < 0.2)
            if may_nest and self._has("durable", 0.08 * rarer):
                yield s.Run(self._name("run"), self._work(depth + 1))
            if may_nest and self._has("await", 0.08 * rarer):
                yield s.Await(self._name("await"), self._call(depth + 1))

    def _trouble(self, in_pool):
        if in_pool and self._has("failure", 0.08):
            return self._rng.choice(["crashes once", "crashes once", "always crashes"])
        if self._has("failure", 0.12):
            return self._rng.choice(["always fails", "rejects"])
        if self._has("retry", 0.3):
            again = ["fails once", "fails twice", "requeues once", "is rate limited once"]
            return self._rng.choice(again)
        return None
