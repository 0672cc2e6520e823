"""python -m benchmarks.chaos: one run on each broker, with default settings all round."""

import argparse
import compileall
import logging
import pickle
import shutil
import tempfile
from pathlib import Path

import uvloop
from rich.console import Console

from benchmarks.chaos.lateness import lateness
from benchmarks.chaos.orders import Mistake
from benchmarks.chaos.run import Plan, run
from benchmarks.chaos.servers import BROKERS, SET_UPS
from benchmarks.reporting import run_benchmark
from tests.support.processes import ROOT

_BREACHES_SHOWN = 3


def describe(plan, report):
    """Yield the report's lines, with its tables in Markdown."""
    evidence = report.evidence
    spared = sum(not evidence.excuses.of_run(run, run.last_seen) for run in evidence.runs)
    yield (
        f"\n{plan.set_up}, seed {plan.seed}: {report.accepted:,} tasks accepted and "
        f"{report.refused:,} refused, {report.faults.total()} faults, {report.seconds:.0f} s. "
        f"Of {len(evidence.runs):,} runs, {spared:,} had no fault that could excuse a repeat."
    )
    yield ", ".join(f"{name} ({count})" for name, count in report.faults.most_common())
    yield "\n| Promise | Cases | Broken |\n|---|---|---|"
    for promise, cases, breaches in report.verdicts.values():
        yield f"| {promise} | {cases:,} | {len(breaches):,} |"
    yield "\n| Seconds | Cases | p50 | p99 | Most |\n|---|---|---|---|---|"
    for name, (count, *seconds) in lateness(evidence).items():
        yield f"| {name} | {count:,} | {' | '.join(f'{each:.2f}' for each in seconds)} |"
    for name, breaches in report.breaches.items():
        yield from (f"\n{name}: {each}" for each in breaches[:_BREACHES_SHOWN])


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", nargs="+", choices=SET_UPS, default=BROKERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[Plan.seed])
    parser.add_argument("--tasks", type=int, default=Plan.tasks)
    parser.add_argument("--faults", type=int, default=Plan.faults)
    parser.add_argument("--rate", type=float, default=Plan.rate, help="tasks a second")
    parser.add_argument("--kinds", nargs="+", default=(), help="inflict only these faults")
    parser.add_argument("--ack-early", action="store_true", help="sabotage: turn late acks off")
    parser.add_argument("--mistake", choices=[*map(str, Mistake)], help="sabotage the orders")
    return parser.parse_args()


def plans(options):
    settings = {"task_acks_late": False} if options.ack_early else {}
    size = options.tasks, options.faults, options.rate, tuple(options.kinds)
    for set_up in options.brokers:
        for seed in options.seeds:
            yield Plan(set_up, seed, *size, settings=settings, mistake=options.mistake)


def make(plan, console):
    """Make one run, and return whether it kept every promise. If not, its folder stays."""
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    console.print(f"The logs and the trace are in {folder}")
    with console.status(plan.set_up) as status:
        report = uvloop.run(run(plan, folder, on_progress=status.update))
    console.print(*describe(plan, report), "FAILED" if report.breaches else "", sep="\n")
    if report.breaches:
        (folder / "evidence.pickle").write_bytes(pickle.dumps(report.evidence))
    else:
        shutil.rmtree(folder)
    return not report.breaches


def main():
    options, console = parse(), Console(highlight=False, soft_wrap=True, markup=False)
    logging.getLogger("aqworker").setLevel(logging.ERROR)
    for source in ("src", "tests/support", "benchmarks/chaos"):  # or each new process may have to
        compileall.compile_dir(ROOT / source, quiet=2)
    for plan in plans(options):
        yield make(plan, console)


run_benchmark(main)
