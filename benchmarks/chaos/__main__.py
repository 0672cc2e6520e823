"""python -m benchmarks.chaos: every broker with three seeds, and once with no faults."""

import argparse
import asyncio
import logging
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from rich.console import Console

from benchmarks.chaos.run import BROKERS, Plan, run


def describe(plan, report):
    found, times = report.findings, [seconds for _, seconds in report.recoveries] or [0]
    return (
        f"{plan.broker}, seed {plan.seed}, {plan.faults} faults: {found.accepted:,} accepted, "
        f"{found.refused:,} refused, {len(found.lost)} lost, {len(found.wrong)} wrong, "
        f"{found.duplicated:,} duplicated. "
        f"Recovery: median {statistics.median(times):.1f} s, longest {max(times):.1f} s. "
        f"Slowest rerun: {found.slowest_rerun:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", nargs="+", choices=BROKERS, default=BROKERS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--tasks", type=int, default=Plan.tasks)
    parser.add_argument("--faults", type=int, default=Plan.faults)
    parser.add_argument("--no-calm", action="store_true", help="leave out the run with no faults")
    parser.add_argument("--ack-early", action="store_true", help="show that the checker can fail")
    options = parser.parse_args()
    logging.getLogger("aqworker").setLevel(logging.ERROR)
    settings = {"task_acks_late": not options.ack_early}
    rounds = [
        *((seed, options.faults) for seed in options.seeds),
        *[(0, 0)] * (not options.no_calm),
    ]
    console, failed = Console(highlight=False, soft_wrap=True, markup=False), False
    for broker in options.brokers:
        for seed, faults in rounds:
            plan = Plan(broker, seed, options.tasks, faults, settings=settings)
            folder = Path(tempfile.mkdtemp(prefix="chaos-"))
            with console.status(broker) as status:
                report = asyncio.run(run(plan, folder, on_progress=status.update))
            console.print(describe(plan, report))
            if report.sound and (faults or not report.findings.duplicated):
                shutil.rmtree(folder)
            else:
                failed, found = True, report.findings
                details = [*found.lost[:5], *found.wrong[:5], *report.casualties[:2]]
                console.print(f"FAILED. The logs are in {folder}", *details, sep="\n")
    sys.exit(failed)


main()
