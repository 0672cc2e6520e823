"""`manage.py aqworker`: the whole `aqworker` command, for the project's app."""

import argparse
import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from aqworker.cli.app_source import AppSource
from aqworker.cli.main import execute
from aqworker.integrations.django.command_line import SKIP_CHECKS

_PACKAGE = "aqworker.integrations.django"
_VARIABLES = {
    "--skip-checks": SKIP_CHECKS,
    "--no-color": "NO_COLOR",
    "--force-color": "FORCE_COLOR",
}
"""Flags that become variables, which the workers that `multi` starts inherit."""


class Command(BaseCommand):
    help = "Runs aqworker's commands, such as `run` and `status`, for this project."
    requires_system_checks = ()  # only a command that runs tasks waits for them

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's parser is left out, since it would take -h, -v and --version for its own."""
        words, for_django = _split(argv[2:])
        source = AppSource(host=_PACKAGE, program_words=[argv[1], *for_django])
        execute(source, words, f"{Path(argv[0]).name} {argv[1]}")

    def print_help(self, prog_name: str, subcommand: str) -> None:
        self.run_from_argv([prog_name, subcommand, "--help"])

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def handle(self, *words: str, **options: Any) -> None:
        """Serve `call_command`, whose caller expects an exception and not an exit."""
        try:
            with contextlib.redirect_stdout(options.get("stdout") or sys.stdout):
                execute(AppSource(host=_PACKAGE), list(words), "aqworker")
        except SystemExit as end:
            if isinstance(status := end.code, int) and status:
                raise CommandError("aqworker has failed", returncode=status) from None


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """Separate aqworker's words from the options that every command of Django's takes."""
    ours: list[str] = []
    for_django: list[str] = []
    remaining = iter(words)
    for word in remaining:
        flag, has_value, _ = word.partition("=")
        if word == "--":
            ours += [word, *remaining]
        elif flag in ("--settings", "--pythonpath"):  # which Django has applied already
            for_django.append(word if has_value else f"{word}={next(remaining, '')}")
        elif word in _VARIABLES:
            os.environ[_VARIABLES[word]] = "1"
        elif word != "--traceback":
            ours.append(word)
    return ours, for_django
