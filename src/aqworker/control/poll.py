"""The tally of one request: who has replied, and who else could."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from aqworker.control import wire
from aqworker.drivers.broker import Member, Roster
from aqworker.errors import InvalidArgument
from aqworker.formats.codec import read_plain


@dataclass(slots=True)
class Answers:
    replies: dict[str, Any] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    from_everyone: bool = False
    """Whether every live worker was addressed, and replied."""
    from_addressed: bool = False
    """Whether every live worker that was addressed replied."""
    vanished: set[str] = field(default_factory=set)
    """The running jobs that a revocation has ended because no worker had them."""
    not_terminated: str | None = None


class Poll:
    def __init__(self, request: wire.Request, limit: int | None, roster: Roster) -> None:
        self._request = request
        self._limit = limit
        self._roster = roster
        self._responded: dict[Member, str] = {}  # with its label, whether addressed or not
        self._bodies: dict[Member, Any] = {}

    def add(self, reply: wire.Reply) -> dict[str, Any] | None:
        """Count a reply, and return it as `{node: body}` if the worker was addressed."""
        member, label = Member(reply.member, reply.node), reply.label or reply.node
        taken = label in self._responded.values()
        self._responded[member] = label
        if not reply.body:
            return None
        try:
            self._bodies[member] = body = read_plain(reply.body)
        except InvalidArgument as error:
            self._bodies[member] = body = {"error": str(error)}
        return {wire.own_label(member.name, member.id) if taken else label: body}

    def responded(self) -> dict[Member, str]:
        return self._labels({})

    def all_responded(self) -> bool:
        return len(self._responded) >= self._roster.live

    def is_over(self) -> bool:
        if self.all_responded() or self._is_full():
            return True
        return self._is_targeted() and self._roster.names is not None and not self._silent({})

    def awaits_only_namesakes(self) -> bool:
        """Whether each destination has replied, on a broker that cannot say how many share it."""
        if self._request.destination is None or self._roster.names is not None:
            return False
        return not self._unmatched(self._responded)

    def has_heard_all(self, ids: Collection[str] | None) -> bool:
        """Whether the members with these ids have responded. None stands for no such list."""
        if ids is None or len(ids) > len(self._responded):
            return False
        return {member.id for member in self._responded}.issuperset(ids)

    def answers(self, heard: Mapping[Member, str]) -> Answers:
        """`heard` are the workers that responded to earlier requests, with their labels."""
        labels, silent = self.responded(), self._silent(heard)
        replies = {labels[member]: body for member, body in self._bodies.items()}
        return Answers(
            replies={label: replies[label] for label in sorted(replies)},
            missing=[] if self._is_full() else silent,
            from_everyone=len(self._bodies) >= max(self._roster.live, len(self._responded)),
            from_addressed=self.all_responded() or (self._is_targeted() and not silent),
        )

    def _is_targeted(self) -> bool:
        return self._request.destination is not None or self._request.pattern is not None

    def _is_full(self) -> bool:
        return self._limit is not None and len(self._bodies) >= self._limit

    def _labels(self, others: Mapping[Member, str]) -> dict[Member, str]:
        """Where several workers want one label, the oldest that has responded gets it."""
        wanted = {**others, **self._responded}
        owners: dict[str, Member] = {}
        for member in sorted(wanted, key=lambda each: (each not in self._responded, each.id)):
            label = wanted[member]
            owners[wire.own_label(member.name, member.id) if label in owners else label] = member
        return {member: label for label, member in owners.items()}

    def _silent(self, heard: Mapping[Member, str]) -> list[str]:
        if self._roster.names is None:  # a label that is in use again is that of a restarted worker
            in_use = set(self._responded.values())
            expected = {member: label for member, label in heard.items() if label not in in_use}
        else:
            members = [Member(id, name) for id, name in self._roster.names.items()]
            expected = {member: heard.get(member, member.name) for member in members}
        labels = self._labels(expected)
        silent = [
            label
            for member, label in labels.items()
            if member not in self._responded and self._request.addresses(member.name, member.id)
        ]
        return sorted([*silent, *filter(self._request.addresses, self._unmatched(labels))])

    def _unmatched(self, members: Mapping[Member, str]) -> set[str]:
        """Return the destinations that stand for none of these workers."""
        known = (each for member in members for each in wire.aliases(member.name, member.id))
        return set(self._request.destination or ()).difference(known)
