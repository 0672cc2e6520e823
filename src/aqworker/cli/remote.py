"""`aqworker status`, `inspect` and `control`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, cast

import typer

from aqworker.app import App
from aqworker.cli import arguments
from aqworker.cli.app_source import AppSource
from aqworker.cli.event_loop import run_connected
from aqworker.cli.options import JsonFlag, split_names
from aqworker.cli.output import (
    EXIT_ERROR,
    EXIT_UNAVAILABLE,
    as_json,
    counted,
    print_json,
    print_table,
    say,
    warn,
)
from aqworker.config import names
from aqworker.control import revoking
from aqworker.control.commands import Command, Kind
from aqworker.control.shapes import MAY_STILL_OBEY, Replies, RequestInfo
from aqworker.control.typed_queues import rejoin_queues, split_queues
from aqworker.errors import InvalidArgument

Destination = Annotated[
    list[str] | None,
    typer.Option("-d", "--destination", metavar="A,B", help="Only these nodes. Default: all."),
]
Pattern = Annotated[
    str | None, typer.Option("--pattern", metavar="GLOB", help="Only the nodes that match.")
]
Timeout = Annotated[
    str, typer.Option("-t", "--timeout", metavar="TIME", help="How long to wait for replies.")
]

_ALIASES = {"revoke_by_stamped_header": "revoke_by_stamped_headers"}


def status(
    source: AppSource,
    destination: Destination = None,
    pattern: Pattern = None,
    timeout: Timeout = "1s",
    json: JsonFlag = False,
) -> None:
    """List the workers that are online."""
    question = "ping" if json else "_overview"
    answers = _broadcast(source.load(), question, {}, destination, pattern, timeout)
    replies, missing = _by_node(answers), answers.missing
    if json:
        print_json(replies)
    elif replies:
        rows = [
            (node, "shutting down" if reply.get("shutdown") else "online")
            for node, reply in replies.items()
        ]
        print_table(["node", "status"], [*rows, *((node, "silent") for node in missing)])
        say(f"\n{counted(len(replies), 'node')} online.")
    _report_problems(answers)


def remote(kind: Kind, summary: str) -> Callable[..., None]:
    """Make the sub-command that sends commands of one kind."""

    def send(
        source: AppSource,
        context: typer.Context,
        words: Annotated[list[str] | None, typer.Argument(metavar="COMMAND [ARGUMENT]...")] = None,
        destination: Destination = None,
        pattern: Pattern = None,
        timeout: Timeout = "1s",
        json: JsonFlag = False,
        help: Annotated[bool, typer.Option("-h", "--help", help="List the commands.")] = False,
    ) -> None:
        from aqworker.worker.commands import all_commands

        app = source.load()
        commands = {name: each for name, each in all_commands(app).items() if name[0] != "_"}
        if not words:
            say(context.get_help())
            listed = [each for _, each in sorted(commands.items()) if each.kind == kind]
            say("\n".join(["Commands:", *(_help(each, brief=True) for each in listed)]))
            raise typer.Exit(0 if help else 2)
        command = _find(commands, words[0], kind)
        if help:
            return say(_help(command, brief=False))
        parsed = arguments.parse(command, rejoin_queues(command.name, words[1:]))
        given = split_queues(command.name, parsed)
        answers = _broadcast(app, command.name, given, destination, pattern, timeout)
        replies = _by_node(answers)
        if json:
            print_json(replies)
        elif replies:
            _print_replies(_as_lists(replies) if command.name == "query_task" else replies)
        if not replies and command.name in revoking.COMMANDS and not (destination or pattern):
            warn("The revocation is kept, and holds for workers that start later.")
        return _report_problems(answers, changes=kind == "control")

    send.__doc__ = summary
    return send


def _help(command: Command, brief: bool) -> str:
    text = command.help.partition("\n")[0] if brief else command.help
    return f"  {arguments.usage(command)}\n      {text}".rstrip()


def _find(commands: Mapping[str, Command], word: str, kind: Kind) -> Command:
    name = word if word in commands else word.lower().replace("-", "_")
    if name == "purge" and name not in commands:
        raise InvalidArgument("use `aqworker purge` for that")
    if (command := commands.get(_ALIASES.get(name, name))) is None:
        hint = names.suggestion(name, commands) or " For a command of your own, give -A."
        raise InvalidArgument(f"there is no {kind} command {word!r}.{hint}")
    if command.kind != kind:
        raise InvalidArgument(f"use `aqworker {command.kind} {command.name}` for that")
    return command


def _broadcast(
    app: App,
    command: str,
    given: Mapping[str, object],
    destination: list[str] | None,
    pattern: str | None,
    timeout: str,
) -> Replies[Any]:
    nodes = None if destination is None else split_names(destination)
    return run_connected(
        app, lambda: app.control.broadcast(command, given, nodes, True, timeout, pattern=pattern)
    )


def _by_node(replies: Replies[Any]) -> dict[str, Any]:
    return {node: body for reply in replies for node, body in reply.items()}


def _report_problems(answers: Replies[Any], changes: bool = False) -> None:
    replies, missing = _by_node(answers), answers.missing
    later = f" {MAY_STILL_OBEY}" if changes and not answers.is_complete else ""
    if not replies:
        expected = f" Expected: {', '.join(missing)}." if missing else ""
        warn(f"Error: no worker replied.{expected}{later}")
        raise typer.Exit(EXIT_UNAVAILABLE)
    if missing or later:
        warn(f"No reply from {', '.join(missing) or 'some workers'}.{later}")
    if any(isinstance(reply, dict) and "error" in reply for reply in replies.values()):
        raise typer.Exit(EXIT_ERROR)
    if answers.not_terminated:
        warn(f"Error: {answers.not_terminated}.")
        raise typer.Exit(EXIT_UNAVAILABLE)


def _as_lists(found: Mapping[str, Any]) -> dict[str, Any]:
    return {node: body if "error" in body else list(body.values()) for node, body in found.items()}


def _print_replies(replies: Mapping[str, Any]) -> None:
    """Choose a table by the replies' shape, so that custom commands get one too."""
    bodies = list(replies.values())
    if all(isinstance(body, dict) and body.keys() in ({"ok"}, {"error"}) for body in bodies):
        texts = {
            node: body.get("ok", f"error: {body.get('error')}") for node, body in replies.items()
        }
        if any("\n" in str(text) for text in texts.values()):
            return say(
                "\n\n".join(f"{names.printable(node)}\n{text}" for node, text in texts.items())
            )
        return print_table(["node", "reply"], list(texts.items()))
    if all(isinstance(body, list) for body in bodies):
        rows = [{"node": node} | _columns(item) for node, body in replies.items() for item in body]
        if headings := list(dict.fromkeys(key for row in rows for key in row)):
            print_table(headings, [[row.get(key) for key in headings] for row in rows])
        for node in (node for node, body in replies.items() if not body):
            say(f"{names.printable(node)}: none")
        return None
    flat = [(node, *pair) for node, body in replies.items() for pair in _flattened("", body)]
    return print_table(["node", "key", "value"], flat)


def _columns(item: object) -> dict[str, object]:
    match item:
        case [str() as state, {"delivery_info": _} as found]:
            return {"state": state} | _columns(found)
        case {"request": delayed, "eta": eta}:
            return {"eta": eta} | _columns(delayed)
        case {"delivery_info": _, "worker_pid": _}:
            return _request_columns(cast(RequestInfo, item))
        case dict():
            return dict(_flattened("", item))
        case _:
            return {"value": item}


def _request_columns(request: RequestInfo) -> dict[str, object]:
    named = [f"{key}={as_json(value)}" for key, value in request["kwargs"].items()]
    return {
        "id": request["id"],
        "name": request["name"],
        "queue": request["delivery_info"]["routing_key"],
        "pid": request["worker_pid"],
        "arguments": ", ".join([*map(as_json, request["args"]), *named]),
    }


def _flattened(prefix: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _flattened(f"{prefix}.{key}" if prefix else str(key), inner)
    else:
        yield prefix, value if isinstance(value, str) else as_json(value)
