"""Tables for the terminal, and as CSV, Markdown and LaTeX, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table

from pixelcnn import files

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_MARKDOWN = re.compile(r"[][\\`*_<>|&~$@]|:(?=/)|(?<=www)\.")
_LATEX = str.maketrans(
    {x: f"\\{x}" for x in "#$%&_{}"}
    | {x: f"{{{x}}}" for x in "[]*-`'\""}  # or they would be arguments, dashes and quotes
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    @classmethod
    def of(cls, title: str, rows: Sequence[dict[str, str]]) -> "Table":
        """From each row's cells by column. A column is left out if all its cells are "-"."""
        header = [name for name in (rows[0] if rows else ()) if any(row[name] != "-" for row in rows)]
        return cls(title, header, [[row[name] for name in header] for row in rows])

    def show(self) -> None:
        """On standard output, unless it is empty. Long cells wrap, and are never cut."""
        if not self.rows:
            return
        columns = (rich.table.Column(name, overflow="fold") for name in self.header)
        table = rich.table.Table(*columns, title=self.title, title_justify="left", box=rich.box.SIMPLE_HEAD)
        for row in self.rows:
            table.add_row(*map(printable, row))
        output = rich.console.Console(markup=False, highlight=False, emoji=False)
        output.width = output.width if output.is_terminal else 200
        output.print(table)

    def markdown(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return "| " + " | ".join(_MARKDOWN.sub(r"\\\g<0>", printable(cell)) for cell in cells) + " |\n"

        return line(self.header) + "|---" + "|--:" * (len(self.header) - 1) + "|\n" + "".join(map(line, self.rows))

    def latex(self) -> str:
        """It needs the `booktabs` package."""

        def line(cells: Sequence[str]) -> str:
            return " & ".join(printable(cell).translate(_LATEX) for cell in cells) + r" \\"

        start = rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}"
        body = start, r"\toprule", line(self.header), r"\midrule", *map(line, self.rows), r"\bottomrule"
        return "\n".join(body) + "\n\\end{tabular}\n"


def number(value: float | None, form: str = ".5f") -> str:
    return "-" if value is None else format(value, form)


def printable(text: str) -> str:
    """A file's name may hold control codes, or bytes that are not text."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def write_csv(path: files.PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers keep their full precision. Text that a spreadsheet would run gets a leading apostrophe."""
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerow(map(_inert, header))
    writer.writerows(map(_inert, row) for row in rows)
    files.write(path, content.getvalue())


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
