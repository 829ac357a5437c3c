"""Console output: results on standard output, progress and warnings on standard error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Column, Table

from supcon_mpl.common import tables

# Markup is off so that users' file names are printed literally.
stdout_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_warning(text: str) -> None:
    stderr_console.print(f"warning: {text}", style="yellow")


def create_progress_bar(visible: bool = True) -> Progress:
    """Create a progress bar whose tasks take a `note` field, shown after the bar."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=stderr_console,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not visible,
    )


@contextmanager
def show_stage_progress(visible: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback `(stage, completed, total)` that shows a progress bar until that stage is complete."""
    progress_bars: dict[str, tuple[Progress, TaskID]] = {}

    def update_bar(stage: str, completed: int, total: int) -> None:
        if stage not in progress_bars:
            stop_bars()
            bar = create_progress_bar(visible)
            progress_bars[stage] = bar, bar.add_task(f"{stage:14}", completed=completed, note="")
            bar.start()
        bar, task = progress_bars[stage]
        bar.update(task, completed=completed, total=total)
        if completed == total:
            stop_bars()

    def stop_bars() -> None:
        for bar, _ in progress_bars.values():
            if bar.live.is_started:
                bar.stop()

    try:
        yield update_bar
    finally:
        stop_bars()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(name, overflow="fold") for name in header), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    stdout_console.width = (
        stdout_console.width if stdout_console.is_terminal else 1000
    )  # in a file, a row stays on one line
    stdout_console.print(table)


def print_titled_table(table: tables.TextTable) -> None:
    stdout_console.print(table.title, style="bold")
    print_table(table.header, table.rows)
