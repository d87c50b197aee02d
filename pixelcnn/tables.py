"""Tables for the terminal and as CSV, in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table

from pixelcnn import files

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def show(self) -> None:
        """On standard output. Long cells wrap, and are never cut."""
        columns = (rich.table.Column(name, overflow="fold") for name in self.header)
        table = rich.table.Table(*columns, title=self.title, title_justify="left", box=rich.box.SIMPLE_HEAD)
        for row in self.rows:
            table.add_row(*row)
        output = rich.console.Console(markup=False, highlight=False, emoji=False)
        output.width = output.width if output.is_terminal else 200
        output.print(table)


def write_csv(path: files.PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers keep their full precision. Text that a spreadsheet would run gets a leading apostrophe."""
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerow(map(_inert, header))
    writer.writerows(map(_inert, row) for row in rows)
    files.write(path, content.getvalue())


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
