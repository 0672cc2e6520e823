"""Finding the command that a request names, and making plain data of its reply."""

import inspect
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, NoReturn
from uuid import UUID

import msgspec
from celery import Celery
from celery.worker.control import Panel
from kombu.utils import json

from aqworker.config import names
from aqworker.control.commands import Command
from aqworker.control.responder import error_reply, without_url_passwords
from aqworker.errors import InvalidArgument
from aqworker.integrations.celery.control.control import control
from aqworker.integrations.celery.control.inspection import inspection
from aqworker.integrations.celery.control.node import CommandContext
from aqworker.integrations.celery.threads import CallThread

_COMMANDS = control.commands | inspection.commands
_OLD_NAMES = {meta.alias: name for name, meta in Panel.meta.items() if meta.alias}

_KOMBU_TYPES = datetime, date, time, Decimal, UUID, bytes


@dataclass(frozen=True, slots=True)
class _State:
    """What a command that was written for Celery's workers gets."""

    app: Celery
    hostname: str

    @property
    def consumer(self) -> NoReturn:
        raise InvalidArgument(
            "this command uses state.consumer, which only Celery's own workers have. Declare it "
            "on the aqworker app, with control_command or inspect_command"
        )


async def obey(node: CommandContext, thread: CallThread) -> bytes:
    """Return the reply to a node's request. The Celery app's own commands run on `thread`."""
    request = node.request
    try:
        return _encode(node, await _run(node, request.method, request.arguments or {}, thread))
    except (Exception, SystemExit) as error:
        return _encode(node, error_reply(request.method, error))


def _encode(node: CommandContext, reply: object) -> bytes:
    return without_url_passwords(json.dumps({node.name: _plain(reply)}).encode())


def _plain(value: object) -> object:
    """Return what kombu's JSON can hold. A native job's arguments can be of many more types."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_plain, value))
    return msgspec.to_builtins(value, builtin_types=_KOMBU_TYPES, str_keys=True, enc_hook=repr)


async def _run(
    node: CommandContext, name: str, arguments: dict[str, Any], thread: CallThread
) -> object:
    if command := _COMMANDS.get(_OLD_NAMES.get(name, name)):
        return await command.run(node, _accepted(command, arguments))
    own = [each for each in node.parts.responder.commands if not each.startswith("_")]
    if name in own:
        return await node.run_own(name, arguments)
    if handler := Panel.data.get(name):  # such as `memsample`, or one that the Celery app declares
        state = _State(node.celery_app, node.name)
        return await thread.call(lambda: handler(state, **arguments))
    hint = names.suggestion(name, [*_COMMANDS, *own, *Panel.data])
    raise InvalidArgument(f"unknown command {name!r}.{hint}")


def _accepted(command: Command, arguments: dict[str, Any]) -> dict[str, Any]:
    """Celery's callers pass on every keyword that they do not know, and its workers ignore them."""
    signature = inspect.signature(command.function)
    own, *parameters = signature.parameters.values()
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        arguments = {
            each.name: arguments[each.name] for each in parameters if each.name in arguments
        }
    try:
        signature.bind(own, **arguments)
    except TypeError as error:
        raise InvalidArgument(f"{command.name}: {error}") from None
    return arguments
