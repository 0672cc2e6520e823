"""Fill docs/api.md with the public API.

The API is every name that `aqworker`, its Celery integration or `aqworker.testing` exports, and
every class or type alias that their signatures and attributes lead to. Each goes under the
`<!-- api: MODULE ... -->` comment that names its module, or else the nearest package above that.
"""

import json
import re
from dataclasses import dataclass

import griffe

import aqworker
import aqworker.integrations.celery
import aqworker.testing

EXPORTED = [
    f"{package.__name__}.{name}"
    for package in (aqworker, aqworker.integrations.celery, aqworker.testing)
    for name in package.__all__
]
TYPE_NAME = re.compile(r"aqworker(\.\w+)*\.[A-Z]\w*")
SECTION = re.compile(r"<!-- api: (.*?) -->")

# These have no underscore because other parts of aqworker use them. They are not for applications.
INTERNAL = {
    "App": "backend choose_queues commands instances middleware redirected",
    "Bridge": "answer banner connected system taking",
    "CeleryBridge": "answer banner connected system taking",
    "Dashboard": "monitor",
    "Failure": "brief of",
    "Follower": "call",
    "Jobs": "hiding record",
    "Queues": "lanes set_paused",
    "Resource": "in_pool in_worker is_async is_for is_replaced key may_replace modules "
    "needs_opening opened opened_async origin",
    "Schedule": "is_sent_through_store next_tick plan ticks_after",
    "SavedSchedule": "is_sent_through_store next_tick plan ticks_after",
    "ScheduleStatus": "as_row",
    "Settings": "broker load masked outbox priorities store",
    "State": "add",
    "Subscription": "is_listening on_listening on_lost on_message until_listening",
    "Task": "apply_async codec delay hides_arguments modules request retry s si spec",
    "TaskSet": "instances",
    "TaskState": "add",
    "Worker": "fail is_embedded is_torn_down parts running stop_requests",
}
# Only aqworker makes instances of these. The same is assumed of any class that is not exported,
# or whose constructor takes one that is not.
NO_CONSTRUCTOR = [
    "CeleryTask",
    "Chain",
    "DeadLetter",
    "Group",
    "GroupJob",
    "Resource",
    "SavedSchedule",
    "Subscription",
]


class InferAttributeTypes(griffe.Extension):
    """Give `self.queues = Queues(...)` its type, so that the page links to the class."""

    def on_attribute_instance(self, *, attr, **_):
        is_call = attr.parent.is_class and isinstance(attr.value, griffe.ExprCall)
        if is_call and not attr.annotation and str(attr.value.function)[0].isupper():
            attr.annotation = attr.value.function


@dataclass
class Entry:
    """One heading of the page."""

    path: str
    """Where it is imported from if it is exported, and otherwise where it is defined."""
    definition: griffe.Object

    def members(self):
        """Return the public members by name, apart from those shown under an exported base."""
        if not self.definition.is_class:
            return {}
        internal = INTERNAL.get(self.definition.name, "").split()
        bases = [base for base in self.definition.mro() if _is_exported(base)]

        def is_shown(name, member):
            if name == "__init__":
                return self._is_made_by_users(member)
            if name in internal or (name.startswith("_") and name != "__call__"):
                return False
            adds_nothing = member.inherited or not member.docstring
            return not (adds_nothing and any(name in base.all_members for base in bases))

        members = self.definition.all_members
        return {name: member for name, member in members.items() if is_shown(name, member)}

    def _is_made_by_users(self, constructor):
        classes = [self.definition, *(each for each in _mentions(constructor) if each.is_class)]
        return self.definition.name not in NO_CONSTRUCTOR and all(map(_is_exported, classes))

    def markdown(self):
        members = self.members()
        names = [name for name in members if name != "__init__"]
        options = {
            "members": names,
            "inherited_members": names,
            "show_attribute_values": self.definition.is_attribute,  # what an alias stands for
            "merge_init_into_class": "__init__" in members,
            "show_root_full_path": _is_exported(self.definition),
        }
        return f"::: {self.path}\n    options: {json.dumps(options)}"


def public_api():
    """Return an entry for each exported name, and for each type that those lead to."""
    extensions = griffe.load_extensions(InferAttributeTypes)
    modules = griffe.load("aqworker", extensions=extensions).modules_collection
    entries = [Entry(path, _definition(modules[path])) for path in EXPORTED]
    for entry in entries:  # the list grows as types are found
        for part in [entry.definition, *entry.members().values()]:
            for found in _mentions(part):
                if all(found is not each.definition for each in entries):
                    entries.append(Entry(found.path, found))
    return entries


def on_page_markdown(markdown, page, config, files):
    if page.file.src_uri != "api.md":
        return markdown
    listed = {module: [] for section in SECTION.findall(markdown) for module in section.split()}
    for entry in sorted(public_api(), key=_reading_order):
        homes = [module for module in listed if entry.definition.path.startswith(f"{module}.")]
        listed[max(homes, key=len)].append(entry.markdown())
    return SECTION.sub(
        lambda section: "\n\n".join(text for each in section[1].split() for text in listed[each]),
        markdown,
    )


def _reading_order(entry):
    definition = entry.definition
    return not _is_exported(definition), definition.module.path, definition.lineno


def _definition(found):
    return found.final_target if found.is_alias else found


def _is_exported(definition):
    return any(_definition(definition.modules_collection[path]) is definition for path in EXPORTED)


def _mentions(part):
    """Yield aqworker's own classes and aliases in a signature, an attribute's type or an alias."""
    for expression in _types_of(part):
        for name in expression.iterate(flat=True) if isinstance(expression, griffe.Expr) else ():
            if isinstance(name, griffe.ExprName) and TYPE_NAME.fullmatch(name.canonical_path):
                found = _definition(part.modules_collection[name.canonical_path])
                if found.is_class or not str(found.value).startswith(("TypeVar", "ParamSpec")):
                    yield found


def _types_of(part):
    if part.is_function:
        return [part.returns, *(parameter.annotation for parameter in part.parameters)]
    if part.is_attribute:
        return [part.value if part.parent.is_module else part.annotation]
    return []
