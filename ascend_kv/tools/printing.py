"""Prints tables so that a narrow terminal loses nothing."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segments
from rich.table import Table

_LONGEST_WORD = 24  # a longer one may be broken
_LEAST_FOR_A_PATH = 8


def print_table(
    console: Console, headings: Sequence[str], rows: Sequence[Sequence[str]], *, numbers: int = 0
) -> None:
    """Prints rows whose last `numbers` cells are numbers. Text wraps between words.

    A table that still does not fit is printed wider than the terminal.
    """
    columns = list(zip(headings, *rows, strict=True))
    least = [max(map(_least_width, " ".join(cells).split())) for cells in columns]
    widths = [max(map(cell_len, cells)) for cells in columns]
    gap = 2 if sum(widths) + 2 * (len(columns) - 1) <= console.width else 1
    room = max(console.width - gap * (len(columns) - 1), sum(least))
    while sum(widths) > room:
        widths[max(range(len(widths)), key=lambda at: widths[at] - least[at])] -= 1
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    for at, (heading, width) in enumerate(zip(headings, widths, strict=True)):
        is_number = at >= len(headings) - numbers
        table.add_column(heading, width=width, overflow="fold", justify="right" if is_number else "left")
    for row in rows:
        table.add_row(*row)
    wide = console.options.update(width=sum(widths) + gap * len(columns))
    console.print(Segments(console.render(table, wide)), crop=False)
    console.print()


def _least_width(word: str) -> int:
    return min(cell_len(word), _LEAST_FOR_A_PATH if "/" in word else _LONGEST_WORD)
