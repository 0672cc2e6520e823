"""Rebuilding a packed value at the sender, which can still be told of a failure.

The rehearsal also decides two things for each instance, and writes them into its packed form:
whether the reader calls the constructor, and which attributes are left to that constructor.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from aqworker.formats.codec.classes import Classes
from aqworker.formats.codec.comparison import Comparison
from aqworker.formats.codec.credentials import Credentials
from aqworker.formats.codec.expected import Contents, Expected
from aqworker.formats.codec.instances import Layout, Values
from aqworker.formats.codec.problems import Oversized, Unfit, with_article
from aqworker.formats.codec.unpacking import LOOSE, STATE, Unpacker, misfitting

_WITHOUT_CODECS = Unpacker(None, {})


class PackedInstance:
    """One instance inside a value, with its packed form."""

    __slots__ = ("copy", "data", "layout", "original", "problem", "unsendable", "withheld")

    def __init__(self, original: object, layout: Layout, data: Values, unsendable: Values) -> None:
        self.original = original
        self.layout = layout
        self.data = data
        self.unsendable = unsendable
        """The attributes that only the constructor can give to the reader."""
        self.withheld: Values = {}
        """The packed attributes that are sent only if the constructor does not make them again."""
        self.copy: object = None
        self.problem: Unfit | None = None

    def withhold(self, credentials: Credentials) -> None:
        """Take out credentials, and a stored hash, which would be wrong in another process."""
        state = self.data.pop(STATE, {})
        for name, packed in state.items():
            plain = _WITHOUT_CODECS.unpack(packed)
            if credentials.found_in((name, plain)) or _is_hash_of(self.original, plain):
                self.withheld[name] = packed
            else:
                self.data.setdefault(STATE, {})[name] = packed

    def send(self, names: list[str]) -> None:
        """Put withheld attributes back."""
        for name in names:
            self.data.setdefault(STATE, {})[name] = self.withheld.pop(name)

    def skip_constructor(self) -> None:
        """Have the reader make the instance without its constructor."""
        self.data["init"] = False
        self.send([*self.withheld])

    def not_remade(self, names: Values, comparison: Comparison) -> list[str]:
        """Return those of these attributes that the copy lacks, or has another value in."""
        if not names:
            return []
        if any(_is_hash_of(self.original, each) for each in names.values()):
            hash(self.copy)  # the class may store it only on first use
        ours, theirs = (
            self.layout.fields(each) | self.layout.attributes(each)
            for each in (self.original, self.copy)
        )
        return [
            name
            for name in names
            if not (name in theirs and comparison.same(ours[name], theirs[name]))
        ]


class Rehearsal(Unpacker):
    """Rebuilds one packed value as its reader will."""

    def __init__(
        self, classes: Classes, instances: list[PackedInstance], expected: Expected
    ) -> None:
        super().__init__(classes)
        self._instances = instances
        self._expected = expected
        self._by_data = {id(each.data): each for each in instances}

    def run(self, value: object, packed: object, repack: Callable[[object], object]) -> object:
        """Return the copy that will arrive. It must pack the same as the value, or this raises."""

        def is_equal(copy: object) -> bool:
            with contextlib.suppress(Unfit, Oversized):
                # `packed` saves packing the value again, unless it has been amended here.
                return (again := repack(copy)) == packed or again == repack(value)
            return False

        credentials = Credentials()
        for each in self._instances:
            each.withhold(credentials)
        if is_equal(copy := self._rebuild(packed)):
            return copy
        # Some constructor changes what it is given, so only those that are needed may run.
        for each in self._instances:
            if not (each.unsendable or each.withheld):
                each.skip_constructor()
        # A codec may encode differently each time, as one that encrypts does.
        if is_equal(copy := self._rebuild(packed)) or repack(value) != repack(value):
            return copy
        raise Unfit(
            "would not arrive equal, because its class changes it when it is rebuilt. "
            "Call aqworker.register_codec for that class"
        )

    def _rebuild(self, packed: object) -> object:
        copy = self.unpack(packed, self._expected)
        if missing := self._not_remade(lambda each: each.withheld):
            for instance, names in missing:
                instance.send(names)
            copy = self.unpack(packed, self._expected)
        if lost := self._not_remade(lambda each: each.unsendable):
            instance, (name, *_) = lost[0]
            instance.problem = Unfit(
                f"holds {with_article(type(instance.unsendable[name]))}, which cannot be sent, "
                "and which the constructor does not set up the same again. "
                "Make it an annotated field of a type that can be sent, "
                "or call aqworker.register_codec for its class. "
                "If the worker is to make its own, use a cached_property"
            ).at(f".{name}")
            self.unpack(packed, self._expected)  # raises the problem, with its place
        return copy

    def _not_remade(
        self, among: Callable[[PackedInstance], Values]
    ) -> list[tuple[PackedInstance, list[str]]]:
        if not any(map(among, self._instances)):
            return []
        comparison = Comparison((each.original, each.copy) for each in self._instances)
        found = ((each, each.not_remade(among(each), comparison)) for each in self._instances)
        return [(each, names) for each, names in found if names]

    def _instance(self, layout: Layout, fields: Values, data: Values) -> object:
        instance = self._by_data[id(data)]
        if instance.problem:
            raise instance.problem
        try:
            instance.copy = super()._instance(layout, fields, data)
        except Unfit:
            instance.skip_constructor()
            instance.copy = super()._instance(layout, fields, data)
        return instance.copy

    def _as_base(self, name: str, data: Values, expected: Expected) -> Any:
        """Only a call by name has a look-alike in it, and its reader may well take the base."""
        return self.unpack(data["v"])


class StoringRehearsal(Rehearsal):
    """For a FieldCheckingUnpacker. Python lets a field hold what its annotation does not allow."""

    def _on_fields(self, fields: Values, contents: Contents, data: Values) -> None:
        if loose := misfitting(fields, contents):
            data[LOOSE] = loose


def _is_hash_of(instance: object, value: object) -> bool:
    with contextlib.suppress(TypeError):  # it is not hashable
        return type(value) is int and value == hash(instance)
    return False
