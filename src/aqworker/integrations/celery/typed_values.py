"""Values of the types that a project has given to `kombu.utils.json.register_type`.

Such a value stays as kombu wrote it until its task is about to run. The process that runs the task
must have imported this module, and the one that registers the type.
"""

from typing import Any

from kombu.utils import json

from aqworker.formats.codec import registry

_STANDARD = frozenset({"datetime", "date", "time", "decimal", "uuid", "bytes", "base64"})
_CODEC = "kombu"
_json: Any = json

# It only reads, and what it reads can be of any class.
registry.BY_NAME[_CODEC] = registry.Codec(object, _CODEC, json.dumps, json.loads)


class UnknownType(ValueError):
    """A value's marker has no decoder."""


class _Registered(registry.Coded):
    def __json__(self) -> object:
        return json.loads(self.text)


def read_object(fields: dict[str, Any]) -> object:
    """An `object_hook` that rebuilds the types which aqworker can send by itself."""
    if fields.keys() != {"__type__", "__value__"}:
        return fields
    if (marker := fields["__type__"]) not in _json._decoders:
        raise UnknownType(f"the type {marker!r:.60} is not registered with kombu in this worker")
    if marker in _STANDARD:
        return _json.object_hook(fields)
    return _Registered(_CODEC, json.dumps(fields))


def modules() -> list[str]:
    """Return the modules of the registered types' decoders, which most often register them too."""
    own = [decode for marker, decode in _json._decoders.items() if marker not in _STANDARD]
    return [module for decode in own if (module := getattr(decode, "__module__", None))]
