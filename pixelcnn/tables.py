"""CSV in which users' text stays text."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from pixelcnn import files

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def write_csv(path: files.PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Numbers keep their full precision. Text that a spreadsheet would run gets a leading apostrophe."""
    content = io.StringIO()
    writer = csv.writer(content)
    writer.writerow(map(_inert, header))
    writer.writerows(map(_inert, row) for row in rows)
    files.write(path, content.getvalue())


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell
