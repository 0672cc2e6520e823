"""The screen, and its keys."""

import time
from collections.abc import Awaitable
from typing import ClassVar

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import DataTable, Footer, Input, Static

from aqworker.config.names import printable
from aqworker.errors import AqworkerError
from aqworker.monitor.actions.jobs import revoke
from aqworker.monitor.actions.queues import set_paused
from aqworker.monitor.actions.workers import command
from aqworker.monitor.job_views import JobView
from aqworker.monitor.monitor import Monitor
from aqworker.monitor.terminal import cells
from aqworker.monitor.terminal.feed import JobFeed
from aqworker.monitor.terminal.widgets import Ask, Confirm, LiveTable
from aqworker.monitor.workers import Node

_VIEWS = {
    "Tasks": "",
    "Failed tasks": "FAILURE,REJECTED",
    "Running tasks": "STARTED,UNKNOWN",
    "Suspended tasks": "WAITING",
}


class TerminalMonitor(App[None]):
    """The task list shows new tasks while the cursor is on its top row, and else stays put."""

    CSS_PATH = "screen.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "#tasks, Ask Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("slash", "search", "Search"),
        Binding("f", "filter", "Filter"),
        Binding("o", "older", "Older"),
        Binding("r", "revoke(False)", "Revoke"),
        Binding("t", "revoke(True)", "Terminate"),
        Binding("l", "rate_limit", "Limit"),
        Binding("p", "pause", "Pause"),
        Binding("s", "shutdown", "Shutdown"),
        Binding("escape", "follow", "Live"),
        Binding("q", "quit", "Quit"),
    ]

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self._monitor = monitor
        self._view = "Tasks"
        self._workers_shown: dict[str, Node] = {}
        self._feed = JobFeed(monitor.jobs, self._draw_tasks)
        self._before = ""
        self._listed: dict[str, JobView] = {}
        self._followed: str | None = None
        self._detailed: object = None
        self._summary = Static(id="summary")
        self._notice = Static(id="notice", markup=False)
        self._worker_table = LiveTable("workers", cells.WORKER_COLUMNS)
        self._queue_table = LiveTable("queues", cells.QUEUE_COLUMNS)
        self._remarks = Static(id="remarks", markup=False)
        self._notes = Static(id="notes", markup=False)
        self._search = Input(
            placeholder="/ to search ids, names, arguments and errors", compact=True
        )
        self._task_table = LiveTable("tasks", cells.TASK_COLUMNS)
        self._detail = Static(id="detail", markup=False)

    def compose(self) -> ComposeResult:
        yield self._summary
        yield self._notice
        yield Horizontal(self._worker_table, self._queue_table, id="cluster")
        yield self._remarks
        yield self._search
        yield self._task_table
        yield self._notes
        yield VerticalScroll(self._detail, id="pane")
        yield Footer()

    def on_mount(self) -> None:
        self.query_one("#pane").border_title = "Task"
        self.call_after_refresh(self.draw)
        self.call_after_refresh(self._start_over)
        self.set_interval(0.5, self.draw)

    def draw(self) -> None:
        monitor = self._monitor
        self._summary.update(self._headline())
        self._notice.display = monitor.problem is not None
        self._notice.update(printable(f"The broker is away: {monitor.problem}. Trying again"))
        self._workers_shown = nodes = {node.name: node for node in monitor.workers.nodes()}
        self._worker_table.show({name: cells.worker_row(node) for name, node in nodes.items()})
        self._worker_table.border_subtitle = "" if nodes else "none is running"
        _show(self._remarks, cells.worker_remarks(nodes.values()))
        self._queue_table.show(
            {
                name: cells.queue_row(name, stats, monitor.queues.backlogs[name])
                for name, stats in monitor.queues.stats.items()
            }
        )
        paused = ", ".join(name for name, stats in monitor.queues.stats.items() if stats.paused)
        self._queue_table.border_subtitle = cells.plain(paused and f"paused: {paused}", "yellow")
        self._draw_tasks()

    def on_input_changed(self, changed: Input.Changed) -> None:
        if changed.input is self._search:
            self._start_over()

    def on_input_submitted(self) -> None:
        self._task_table.focus()

    def on_data_table_row_highlighted(self, highlighted: DataTable.RowHighlighted) -> None:
        if highlighted.data_table is self._task_table:
            self._draw_detail()

    def action_search(self) -> None:
        self._search.focus()

    def action_filter(self) -> None:
        views = list(_VIEWS)
        self._view = views[(views.index(self._view) + 1) % len(views)]
        self._start_over()

    def action_older(self) -> None:
        if (found := self._feed.found) and found.next:
            self._start_over(found.next)
        else:
            self.notify("There is no older task")

    def action_follow(self) -> None:
        if self._search.has_focus or (self._task_table.cursor_row <= 0 and not self._before):
            self._search.clear()
        self._task_table.focus()
        self._start_over()

    @work
    async def action_revoke(self, terminate: bool) -> None:
        if task := self._task_for_action():
            question = f"{'Revoke and stop' if terminate else 'Revoke'} {task.name}[{task.uuid}]?"
            if await self.push_screen_wait(Confirm(question)):
                await self._report(revoke(self._monitor, task.uuid, terminate))

    @work
    async def action_rate_limit(self) -> None:
        if task := self._task_for_action():
            question = f"How often may each worker start {task.name}?"
            if rate := await self.push_screen_wait(Ask(question, "5/s, 200/m, or 0 for no limit")):
                arguments = {"task_name": task.name, "rate_limit": rate}
                await self._report(command(self._monitor, "rate_limit", arguments, None))

    @work
    async def action_pause(self) -> None:
        queue = self._queue_table.selected or ""
        if (stats := self._monitor.queues.stats.get(queue)) is None:
            self.notify("There is no queue", severity="warning")
        elif await self.push_screen_wait(
            Confirm(f"{'Resume' if stats.paused else 'Pause'} the queue {queue}?")
        ):
            await self._report(set_paused(self._monitor, queue, not stats.paused))

    @work
    async def action_shutdown(self) -> None:
        if (node := self._workers_shown.get(self._worker_table.selected or "")) is None:
            self.notify("There is no worker", severity="warning")
        elif node.id is None or not node.is_alive:
            self.notify(
                printable(f"{node.name} cannot be reached"), severity="warning", markup=False
            )
        elif await self.push_screen_wait(
            Confirm(f"Shut {node.name} down, after its running tasks?")
        ):
            await self._report(command(self._monitor, "shutdown", {}, node.id))

    def _headline(self) -> Text:
        monitor = self._monitor
        recent = monitor.rates.last(time.time(), 5)
        return Text.assemble(
            ("aqworker  ", "bold"),
            (f"{recent.succeeded or 0:,.1f}/s succeeded  ", "green"),
            (f"{recent.failed or 0:,.1f}/s failed  ", "red" if recent.failed else "dim"),
            (f"{monitor.dropped:,} events dropped  " if monitor.dropped else "", "yellow"),
            (printable(str(monitor.app.conf.broker)), "dim"),
        )

    def _start_over(self, before: str = "") -> None:
        self._before, self._listed = before, {}
        self._task_table.move_cursor(row=0)
        self._feed.found = None
        self._follow_list(before)

    @work(exclusive=True, group="list")
    async def _follow_list(self, before: str) -> None:
        await self._feed.follow_list(self._search.value, _VIEWS[self._view], before)

    @work(exclusive=True, group="job")
    async def _follow_job(self, id: str | None) -> None:
        if id is not None:
            await self._feed.follow_job(id)

    def _draw_tasks(self) -> None:
        feed, table = self._feed, self._task_table
        latest = {job.uuid: job for job in feed.found.jobs} if feed.found else {}
        is_held = table.cursor_row > 0 and bool(self._listed)
        if is_held and feed.is_live:
            self._listed = {id: latest.get(id, job) for id, job in self._listed.items()}
        else:
            self._listed = latest
        table.show({id: cells.task_row(job) for id, job in self._listed.items()}, not is_held)
        table.border_title = f"{self._view}, older" if self._before else self._view
        table.border_subtitle = cells.list_status(feed.found, feed.is_live, is_held)
        notes = [str(feed.error)] if feed.error else feed.found.notes if feed.found else ()
        _show(self._notes, " ".join(notes))
        self._draw_detail()

    def _draw_detail(self) -> None:
        feed, id = self._feed, self._task_table.selected
        if id != self._followed:
            self._followed = id
            self._follow_job(id)
        if (job := self._listed.get(id or "")) is None:
            self._detailed = None
            self._detail.update(self._why_empty())
            return
        shown = (feed.job, feed.arguments) if feed.job and feed.job.uuid == id else (job, None)
        if shown != self._detailed:  # large arguments are slow to lay out
            self._detailed = shown
            self._detail.update(cells.task_detail(*shown))

    def _why_empty(self) -> str:
        if self._feed.found is None or self._feed.found.timed_out:
            return ""
        if self._search.value or _VIEWS[self._view] or self._before:
            return "No task matches."
        return "No task yet. Enqueue one, and it appears here."

    def _task_for_action(self) -> JobView | None:
        if (task := self._listed.get(self._task_table.selected or "")) is None:
            self.notify("No task is selected", severity="warning")
        return task

    async def _report(self, action: Awaitable[str]) -> None:
        try:
            self.notify(printable(await action, keep="\n"), markup=False)
        except AqworkerError as error:
            self.notify(printable(str(error), keep="\n"), severity="error", markup=False)


def _show(line: Static, text: str) -> None:
    line.display = bool(text)
    line.update(printable(text, keep="\n"))
