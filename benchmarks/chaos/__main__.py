"""python -m benchmarks.chaos: every broker with three seeds, and once with no faults.

With PostgreSQL, one more run kills only senders and relays, and no task may run twice in it.
"""

import argparse
import asyncio
import logging
import shutil
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from benchmarks.chaos.faults import OF_TRANSACTIONS
from benchmarks.chaos.orders import Mistake
from benchmarks.chaos.run import BROKERS, Plan, run


def describe(plan, report):
    found, times = report.findings, [seconds for _, seconds in report.recoveries] or [0]
    kinds = f" ({', '.join(plan.kinds)})" if plan.kinds else ""
    text = (
        f"{plan.broker}, seed {plan.seed}, {plan.faults} faults{kinds}: "
        f"{found.accepted:,} accepted, {found.refused:,} refused, {len(found.lost)} lost, "
        f"{len(found.wrong)} wrong, {found.duplicated:,} duplicated. "
        f"Recovery: median {statistics.median(times):.1f} s, longest {max(times):.1f} s. "
        f"Slowest rerun: {found.slowest_rerun:.1f} s"
    )
    if orders := report.orders:
        text += (
            f". Orders: {orders.committed:,} committed, {len(orders.unknown)} read as UNKNOWN; "
            f"{orders.rolled_back:,} rolled back, {len(orders.ghosts)} of them run"
        )
    return text


def plans(broker, options):
    settings = {"task_acks_late": not options.ack_early}
    plan = Plan(
        broker, 0, options.tasks, options.faults, settings=settings, mistake=options.mistake
    )
    for seed in options.seeds:
        yield replace(plan, seed=seed)
    if not options.no_calm:
        yield replace(plan, faults=0)
        if broker == "postgres" or broker.endswith("+outbox"):
            yield replace(plan, kinds=tuple(OF_TRANSACTIONS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", nargs="+", choices=BROKERS, default=BROKERS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("--tasks", type=int, default=Plan.tasks)
    parser.add_argument("--faults", type=int, default=Plan.faults)
    parser.add_argument("--no-calm", action="store_true", help="make only the seeds' runs")
    parser.add_argument("--ack-early", action="store_true", help="show that the checker can fail")
    parser.add_argument(
        "--mistake", choices=list(map(str, Mistake)), help="show that the checks of orders can fail"
    )
    options = parser.parse_args()
    logging.getLogger("aqworker").setLevel(logging.ERROR)
    console, failed = Console(highlight=False, soft_wrap=True, markup=False), False
    for broker in options.brokers:
        for plan in plans(broker, options):
            folder = Path(tempfile.mkdtemp(prefix="chaos-"))
            with console.status(broker) as status:
                report = asyncio.run(run(plan, folder, on_progress=status.update))
            console.print(describe(plan, report))
            if report.sound:
                shutil.rmtree(folder)
            else:
                failed, found = True, report.findings
                details = [*found.lost[:5], *found.wrong[:5], *report.casualties[:2]]
                if report.orders:
                    details += [*report.orders.ghosts[:5], *report.orders.unknown[:5]]
                console.print(f"FAILED. The logs are in {folder}", *details, sep="\n")
    sys.exit(failed)


main()
