"""A table that is refilled in place, and the dialogs."""

from collections.abc import Mapping
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.coordinate import Coordinate
from textual.screen import ModalScreen
from textual.widgets import DataTable, Input, Static

from aqworker.config.names import printable
from aqworker.monitor.terminal.cells import QUEUE_COLUMNS, Row

_NUMBERS = {"started", "lag", "ran", *QUEUE_COLUMNS} - {"queue"}


class LiveTable(DataTable[Text]):
    def __init__(self, id: str, columns: Mapping[str, int]) -> None:
        super().__init__(id=id, cursor_type="row", cursor_foreground_priority="renderable")
        self.border_title = id.capitalize()
        self.shown: list[str] = []
        self._headings = columns

    def on_mount(self) -> None:
        for heading, width in self._headings.items():
            label = Text(heading, justify="right" if heading in _NUMBERS else "left")
            self.add_column(label, width=width)

    @property
    def selected(self) -> str | None:
        return self.shown[self.cursor_row] if 0 <= self.cursor_row < len(self.shown) else None

    def show(self, rows: Mapping[str, Row], follow: bool = False) -> None:
        """The cursor moves with the selected key. With `follow`, it stays on its row instead."""
        selected, self.shown = self.selected, list(rows)
        if len(rows) < self.row_count:
            self.clear()
        for index, row in enumerate(rows.values()):
            if index >= self.row_count:
                self.add_row(*row)
            elif row != self.get_row_at(index):
                for column, cell in enumerate(row):
                    self.update_cell_at(Coordinate(index, column), cell)
        if not follow and selected and selected in rows and selected != self.selected:
            self.move_cursor(row=self.shown.index(selected))


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("n,escape", "dismiss(False)"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(printable(self._question), markup=False)
            yield Static("y: yes    n: no", classes="hint")


class Ask(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, question: str, example: str) -> None:
        super().__init__()
        self._question = question
        self._example = example

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(printable(self._question), markup=False)
            yield Input(placeholder=self._example)
            yield Static("enter: set    escape: cancel", classes="hint")

    def on_input_submitted(self, submitted: Input.Submitted) -> None:
        submitted.stop()
        self.dismiss(submitted.value.strip() or None)
