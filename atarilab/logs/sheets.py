"""Reading a CSV file that may have been through a spreadsheet, one row at a time."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from atarilab.errors import UsageError

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_SAMPLED_ROWS = 200
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})|-?0,\d+")  # 1,234 could as well be a thousand


def as_text(cell: str) -> str:
    """For writing: a spreadsheet must not take a user's name for a formula."""
    return "'" + cell if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _column_name(cell: str) -> str:
    return re.sub(r"[ -]", "_", cell.strip().lower())


class Sheet:
    """The columns `required`, and those of `optional` that the file has, in any order and letter case.

    The header is the first line that names all of `required`, and the lines above it are titles.
    """

    def __init__(self, path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.path = path
        self.torn: list[int] = []
        """The lines that `rows` passed over, because they have too few cells or too many."""
        self._header_line, self._delimiter, self._header = self._find_header(required)
        self.columns = [name for name in (*required, *optional) if name in self._header]
        for name in self.columns:
            if self._header.count(name) > 1:
                raise UsageError(f"{path}, line {self._header_line}: two columns are named {name}. Rename one.")
        sample = itertools.islice(self.rows(), _SAMPLED_ROWS)
        self._decimal_comma = any(_DECIMAL_COMMA.fullmatch(cell) for _, cells in sample for cell in cells)

    @contextlib.contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            with self.path.open("rb") as file:
                encoding = json.detect_encoding(file.read(4))  # UTF-8, -16 or -32, marked or not
            with self.path.open(encoding=encoding, errors="replace") as file:
                yield file
        except OSError as error:
            raise UsageError(f"cannot read {self.path}: {error.strerror}.") from None
        except csv.Error as error:
            raise UsageError(f"{self.path} is not a CSV file ({error}). Save it as CSV, or restore it.") from None

    def _find_header(self, required: Sequence[str]) -> tuple[int, str, list[str]]:
        with self._open() as file:
            for number, line in enumerate(itertools.islice(file, _MOST_TITLE_LINES), 1):
                for delimiter in _DELIMITERS:
                    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                    names = [_column_name(cell) for cell in cells]
                    if set(required) <= set(names):
                        return number, delimiter, names
        raise UsageError(f"{self.path} has no header line that names {', '.join(required)}. Put one at the top.")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and its cells in the order of `columns`. Empty rows are passed over."""
        self.torn = []
        places = [self._header.index(name) for name in self.columns]
        width = max(place for place, name in enumerate(self._header, 1) if name)
        with self._open() as file:
            # A power cut can leave zeros where the end of a file should be.
            lines = (line.partition("\0")[0] for line in itertools.islice(file, self._header_line, None))
            reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
            for cells in reader:
                line = self._header_line + reader.line_num
                if not "".join(cells).strip():
                    continue
                if len(cells) != len(self._header) and (len(cells) < width or any(cells[width:])):
                    self.torn.append(line)
                    continue
                picked = [cells[place].strip() for place in places]
                if picked[0].lower() != self.columns[0]:  # files that were joined repeat the header
                    yield line, picked

    def number(self, cell: str, line: int, column: str) -> float:
        """The value of a cell. Separators between thousands are refused, as 1,234 and 1.234 have two readings."""
        try:
            if not self._decimal_comma:
                return float(cell)
            if "." not in cell:
                return float(cell.replace(",", "."))
        except ValueError:
            pass
        raise self.bad_cell(cell, line, column, "a plain number")

    def bad_cell(self, cell: object, line: int, column: str, expected: str) -> UsageError:
        """The error that says where a cell is, and what it should have been."""
        return UsageError(
            f"{self.path}, line {line}: {column} is {str(cell)[:40]!r}, which is not {expected}. "
            "Correct it, with no units and no separator between thousands."
        )
