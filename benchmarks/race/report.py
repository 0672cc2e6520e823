"""The medians, as tables and as a chart."""

import statistics
from typing import NamedTuple

from rich.table import Table

from benchmarks.race.lines import Line

_NOT_PEERS = ("aqworker", "bare")
NOISE = 1.05
"""aqworker may seem to beat the bare loop by this factor before the run fails."""


class Standing(NamedTuple):
    line: Line
    figures: dict
    """By contender."""
    cpu: dict

    @property
    def rival(self):
        """Its name and figure, or None if it did not take part."""
        if isinstance(self.line.rival, int):
            return "ideal", self.line.rival
        peers = [name for name in self.figures if name not in _NOT_PEERS]
        best = max if self.line.unit == "/s" else min
        name = self.line.rival or best(peers, key=self.figures.get, default=None)
        return (name, self.figures[name]) if name in self.figures else None

    @property
    def ratio(self):
        return self._times_as_good_as(self.rival[1])

    @property
    def share_of_ceiling(self):
        """None if the bare loop did not take part, or if the figure is itself a ratio."""
        has_ceiling = "bare" in self.figures and self.line.unit != "times"
        return self._times_as_good_as(self.figures["bare"]) if has_ceiling else None

    @property
    def is_under_ceiling(self):
        return (self.share_of_ceiling or 0) <= NOISE

    @property
    def met(self):
        return not self.rival or self.ratio >= self.line.target

    def _times_as_good_as(self, theirs):
        ratio = self.figures["aqworker"] / theirs
        return ratio if self.line.unit == "/s" else 1 / ratio


def standing(line, medians):
    """`medians` holds the figures by trial and contender."""
    ours = medians[line.our_trial or line.trial]
    field = medians[line.trial] | {name: ours[name] for name in _NOT_PEERS if name in ours}
    figures = {name: each[line.figure] for name, each in field.items()}
    cpu = {name: each.get("cpu") for name, each in field.items() if line.figure == "rate"}
    return Standing(line, figures, cpu)


def _number(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def in_full(standings, names):
    table = Table("", *names, title="Medians, and in brackets the workers' CPU per task in µs")
    for line, figures, cpu in standings:
        cells = [
            _number(figures.get(name)) + (f" ({cpu[name]:.0f})" if cpu.get(name) else "")
            for name in names
        ]
        table.add_row(f"{line.label}, {line.unit}", *cells)
    return table


def against_targets(standings):
    table = Table("", "aqworker", "against", "times as good", "target", "of the bare loop")
    for each in standings:
        unit, verdict, ceiling = each.line.unit, ["", "", ""], ""
        if each.rival:
            name, theirs = each.rival
            target = f"{each.line.target:.3g}: {'met' if each.met else 'MISSED'}"
            verdict = [f"{name}, {_number(theirs)} {unit}", f"{each.ratio:.2f}", target]
        if share := each.share_of_ceiling:
            ceiling = f"{share:.0%}" + ("" if each.is_under_ceiling else ": NO CEILING")
        ours = f"{_number(each.figures['aqworker'])} {unit}"
        table.add_row(each.line.label, ours, *verdict, ceiling)
    return table


def distances(medians):
    """Yield what the relay really added in each distant trial."""
    for trial, field in medians.items():
        if "added" in field["aqworker"]:
            added = statistics.median(each["added"] for each in field.values())
            held = ", ".join(f"{name} {each['held']:.2f}" for name, each in field.items())
            yield (
                f"In {trial}, the relay added {added:.2f} ms to an idle round trip. "
                f"During the drains, it held a request for this many ms on average: {held}."
            )


def chart(standings):
    """Return an SVG with a panel of bars for each of the first four lines."""
    panels = [
        f'<g transform="translate({12 + 320 * (index % 2)} {200 * (index // 2)})">\n'
        + "\n".join(_panel(line, figures))
        + "\n</g>"
        for index, (line, figures, _) in enumerate(standings[:4])
    ]
    return "\n".join(
        [
            '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 406" width="780"'
            ' font-family="sans-serif" font-size="13" fill="#0f172a">',
            '<rect width="100%" height="100%" fill="white"/>',
            *panels,
            "</svg>\n",
        ]
    )


def _panel(line, figures):
    """The bare loop's bar is cut short, or the peers' bars would be too small to see."""
    yield f'<text y="22" font-weight="bold">{line.label}</text>'
    best = max(figure for name, figure in figures.items() if name != "bare")
    for row, name in enumerate(sorted(figures, key=figures.get, reverse=True)):
        top, full = 33 + 18 * row, 130 * figures[name] / best
        width, cut = min(145, full), " →" if full > 145 else ""
        colour = {"aqworker": "#2563eb", "bare": "#e2e8f0"}.get(name, "#94a3b8")
        yield f'<text y="{top + 11}">{"bare loop" if name == "bare" else name}</text>'
        yield f'<rect x="70" y="{top}" width="{width:.1f}" height="14" fill="{colour}"/>'
        yield f'<text x="{75 + width:.1f}" y="{top + 11}">{figures[name]:,.0f}/s{cut}</text>'
