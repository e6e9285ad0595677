"""CSV files that open safely in a spreadsheet."""

import csv
import io
from collections.abc import Iterable

FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as CSV text. A string that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_escape_formula, row) for row in rows)
    return buffer.getvalue()


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
