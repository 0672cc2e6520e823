"""Printing a benchmark's lines, and ending it with a status that says if it met its targets."""

import sys

from tests.support.servers import MissingProgram


def report(text, met):
    print(text, "" if met else "MISSED", flush=True)
    return met


async def report_each(lines):
    return [report(*line) async for line in lines]


def run_benchmark(main):
    """`main` yields or returns, for each target, whether it was met."""
    try:
        met = list(main())
    except MissingProgram as missing:
        sys.exit(str(missing))
    sys.exit(not all(met))
