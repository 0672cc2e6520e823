"""python -m benchmarks.race: every contender in turn, on private servers."""

import argparse
import os
import platform
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from benchmarks.race import report
from benchmarks.race.lines import LINES, TRIALS
from benchmarks.reporting import run_benchmark
from benchmarks.servers import DurablePostgres
from tests.support.servers import RabbitServer, RedisServer

SERVERS = {"redis": RedisServer, "amqp": RabbitServer, "postgres": DurablePostgres}


def race(trials, rounds, progress):
    """Return the median of each figure, by trial and contender."""
    bar = progress.add_task(
        "", total=rounds * sum(len(each.contenders) for each in trials.values())
    )
    figures = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for name, trial in trials.items():
        kind = SERVERS[trial.broker]
        with tempfile.TemporaryDirectory() as folder, kind(folder) as server:
            for contender in trial.contenders * rounds:
                progress.update(bar, description=f"{name}: {contender.name:9}", refresh=True)
                for figure, value in trial.run(contender, server.url).items():
                    figures[name][contender.name][figure].append(value)
                if kind is RedisServer:
                    server.call("FLUSHALL")
                if kind is DurablePostgres:
                    server.clear()
                progress.advance(bar)
    return {
        trial: {
            name: {figure: statistics.median(values) for figure, values in own.items()}
            for name, own in field.items()
        }
        for trial, field in figures.items()
    }


def main():
    names = list(dict.fromkeys(line.trial for line in LINES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", nargs="+", choices=names, default=names)
    parser.add_argument("--brokers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--contenders", nargs="+", help="only these, beside aqworker")
    parser.add_argument("--scale", type=float, default=1, help="of the number of tasks")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    options = parser.parse_args()
    console = Console(width=None if sys.stdout.isatty() else 230, highlight=False)
    chosen = [name for name in options.trials if TRIALS[name].broker in options.brokers]
    lines = [line for line in LINES if line.trial in chosen]
    trials = {
        name: TRIALS[name].narrowed(options.contenders, options.scale)
        for line in lines
        for name in (line.trial, line.our_trial)
        if name
    }
    field = {each.name: each for trial in trials.values() for each in trial.contenders}
    with console.status("installing the peers"):
        versions = [contender.install() for contender in field.values()]
    with Progress(console=console, auto_refresh=False) as progress:  # which would take CPU
        medians = race(trials, options.rounds, progress)

    standings = [report.standing(line, medians) for line in lines]
    console.print(report.in_full(standings, list(field)), report.against_targets(standings))
    console.print(*report.distances(medians), sep="\n")
    console.print(
        f"{options.rounds} rounds on {os.cpu_count()} {platform.machine()} cores, with Python "
        f"{platform.python_version()}: {', '.join(versions)}."
    )
    if options.chart:
        options.chart.write_text(report.chart(standings), encoding="utf-8")
    return [each.met and each.is_under_ceiling for each in standings]


run_benchmark(main)
