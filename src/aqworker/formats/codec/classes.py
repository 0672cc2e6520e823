"""The classes that a message may name. Decoding never imports a class, and builds only these."""

import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any, Literal, Self, get_args, get_origin

from aqworker.config.origins import importable_name
from aqworker.formats.codec import hints, models
from aqworker.formats.codec.annotations import Unresolved, field_hints


class Classes:
    """The classes that some annotations mention, directly or through their fields."""

    LACKING = "which the task's annotations do not mention"
    """What an error says of any other class."""
    REMEDY = "Annotate it, with a class that exists at run time"

    def __init__(self, mentioned: Iterable[object] = ()) -> None:
        self._seen: list[object] = []
        self._by_name: dict[str, type] = {}
        self.has_secret = False
        """Whether one of them holds a secret, as pydantic's SecretStr does."""
        self.unresolved: list[Unresolved] = []
        """The annotations among them that could not be evaluated."""
        for hint in mentioned:
            self._collect(hint)

    def __contains__(self, cls: type) -> bool:
        return self._by_name.get(class_name(cls)) is cls

    @classmethod
    def only(cls, classes: Iterable[type]) -> Self:
        """Allow these classes, without those that their fields mention."""
        allowed = cls()
        allowed._by_name = {class_name(each): each for each in classes}
        return allowed

    def find(self, name: str) -> type | None:
        """Look a class up by `module:name`, or by its name alone if it has changed modules."""
        if cls := self._by_name.get(name):
            return cls
        bare = name.partition(":")[2]
        namesakes = [cls for cls in self._by_name.values() if cls.__qualname__ == bare]
        return namesakes[0] if len(namesakes) == 1 else None

    def _collect(self, hint: object) -> None:
        for option in hints.options(hint):
            if option not in self._seen:
                self._seen.append(option)
                for inner in self._visit(option):
                    self._collect(inner)

    def _visit(self, hint: Any) -> list[object]:
        """Take note of one hint, and return those that it mentions."""
        if get_origin(hint) is Literal:
            return [*map(type, get_args(hint))]
        if get_origin(hint):
            return [*get_args(hint), get_origin(hint)]
        if isinstance(hint, Unresolved):
            self.unresolved.append(hint)
        if not isinstance(hint, type):
            return []
        self.has_secret |= models.is_secret(hint)
        if not models.family_of(hint):
            return [*field_hints(hint).values()] if hints.is_typed_dict(hint) else []
        self._by_name[class_name(hint)] = hint
        # A worker that has imported a class surely has the subclasses in the same module.
        subclasses: list[type] = type.__subclasses__(hint)
        nearby = [sub for sub in subclasses if sub.__module__ == hint.__module__]
        return [*models.hints_of(hint).values(), models.unparametrized(hint), *nearby]


class ImportedClasses(Classes):
    """The classes that some annotations mention, and those of the modules that are imported."""

    LACKING = "which no annotation mentions and no imported module defines"
    REMEDY = "Define the class at the top level of a module"

    def __contains__(self, cls: type) -> bool:
        return self.find(class_name(cls)) is cls

    def find(self, name: str) -> type | None:
        return self._by_name.get(name) or imported_class(name) or super().find(name)


def imported_class(name: str) -> type | None:
    """Find a class by `class_name`. No code runs, not even that of a module which loads lazily."""
    module, _, path = name.partition(":")
    if module not in sys.modules and module == importable_name("__main__"):
        module = "__main__"
    try:
        found: object = functools.reduce(
            inspect.getattr_static, path.split("."), sys.modules[module]
        )
    except (KeyError, AttributeError):
        return None
    return found if issubclass(type(found), type) and isinstance(found, type) else None


def class_name(cls: type) -> str:
    """Return the name by which messages know a class."""
    return f"{importable_name(cls.__module__)}:{cls.__qualname__}"
