"""Cut the lines of a CSV or TSV file into rows of cells, so that a stray quote costs one row at most.

CSV always quotes as RFC 4180 says. A TSV file either does too, as pandas, Excel and DPR write it, or is plain, as
MS MARCO is: there a quote is only a character. Nothing in the file says which, so its first lines vote.
"""

import csv
import logging
import re
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from jblend.errors import JblendError
from jblend.host import files

log = logging.getLogger(__name__)

QUOTED_CELL = re.compile(r' *"[^"]*(?:""[^"]*)*"')
VOTING_LINES = 2000


class _QuotedRow(NamedTuple):
    """What comes of reading a row as CSV, from the next line on."""

    cells: list[str] | None  # None if its quotes are not valid
    lines: list[str]  # those that the attempt read


class RowReader:
    """Yields each row's line number, with its cells or the error that spoils it. `width` may change between rows."""

    def __init__(
        self, lines: Iterator[tuple[int, str]], delimiter: str, width: int, has_header: bool, name: str
    ) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), files.LARGEST_TEXT))
        self.width = width
        self._lines = lines
        self._ahead: deque[tuple[int, str]] = deque()  # lines that were read, and are not yet part of a row
        self._delimiter = delimiter
        self._name = name
        self._single_lines_before = 0  # an unclosed quote ran up to this line, so no other is followed that far again
        self._has_warned = False
        self._may_be_plain = delimiter == "\t"
        self._is_plain = False
        self._is_surely_quoted = not self._may_be_plain
        if self._may_be_plain:
            self._vote(has_header)

    def __iter__(self) -> Iterator[tuple[int, list[str] | JblendError]]:
        while self._peek(0) is not None:
            number = self._ahead[0][0]
            line_count = 1
            try:
                cells, line_count = self._next_row()
                outcome: list[str] | JblendError = cells
            except JblendError as error:
                outcome = error
            taken = [self._ahead.popleft()[1] for _ in range(line_count)]
            if any(files.BAD_BYTES in line for line in taken):
                outcome = JblendError(files.NOT_UNICODE)
            yield number, outcome

    def _next_row(self) -> tuple[list[str], int]:
        """Return the next row's cells, and how many lines it takes."""
        number, line = self._ahead[0]
        if len(line) > files.LARGEST_TEXT:
            files.require_sound_line(line)
        plain = self._split_plainly(line)
        plain_fits = self._may_be_plain and len(plain) == self.width
        if '"' not in line or (self._is_plain and plain_fits):
            return plain, 1

        quoted = self._read_quoted(0, one_line=self._is_plain or number < self._single_lines_before)
        if quoted.cells is None:
            self._single_lines_before = max(self._single_lines_before, number + len(quoted.lines) - 1)
        elif not self._swallows_rows(quoted):
            if not self._may_be_plain and len(quoted.lines) > 2 and all(self._look_like_rows(quoted.lines)):
                self._warn_once(number, "a quoted cell spans lines that look like whole rows")
            return quoted.cells, len(quoted.lines)
        elif plain_fits:
            self._warn_once(number, "a quote is taken for text, since the next lines are whole rows")
        if plain_fits:
            return plain, 1
        raise JblendError("its quotes are not valid CSV; put a cell with a quote in quotes, and double those inside")

    def _swallows_rows(self, row: _QuotedRow) -> bool:
        """Say whether a cell of several lines is more likely to be whole rows between two stray quotes."""
        if self._is_surely_quoted and len(row.cells or ()) == self.width:
            return False
        first_fits, *others_fit = self._look_like_rows(row.lines)
        return any(others_fit) and (first_fits or len(row.cells or ()) != self.width)

    def _look_like_rows(self, lines: list[str]) -> list[bool]:
        """Say of each line whether it has a row's width, and starts with a number if the first does."""
        rows = list(map(self._split_plainly, lines))
        is_numbered = rows[0][0].isdigit()
        return [1 < len(row) == self.width and (not is_numbered or row[0].isdigit()) for row in rows]

    def _warn_once(self, line_number: int, warning: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s, line %d: %s", self._name, line_number, warning)

    def _vote(self, has_header: bool) -> None:
        """Decide whether a TSV file quotes its cells. A writer that does leaves no quote outside such a cell."""
        plain = 0  # rows that no such writer would make
        wrapped = 0  # rows with a whole cell in quotes, which plain text can have too
        escaped = 0  # those of them where the quotes were needed
        index = 0
        characters = 0
        while index < VOTING_LINES and characters < files.LARGEST_TEXT and self._peek(index) is not None:
            lines = [self._ahead[index][1]]
            if '"' in lines[0]:
                row = self._read_quoted(index, one_line=False)
                characters += sum(map(len, row.lines))
                if row.cells is None or not self._is_as_written("".join(row.lines)):
                    plain += 1
                elif not self._swallows_rows(row):
                    lines = row.lines
                    wrapped += 1
                    escaped += any(re.search('["\t\n]', cell) is not None for cell in row.cells)
            characters += len(lines[0])
            index += len(lines)
        self._is_surely_quoted = escaped > plain
        self._is_plain = 0 < plain >= wrapped if has_header else not self._is_surely_quoted

    def _is_as_written(self, text: str) -> bool:
        """Say whether every quote of a row belongs to a cell that is quoted whole."""
        return '"' not in re.sub(rf"(?:^|(?<=\t)){QUOTED_CELL.pattern}", "", text)

    def _read_quoted(self, start: int, one_line: bool) -> _QuotedRow:
        lines: list[str] = []

        def feed() -> Iterator[str]:
            characters = 0
            for index in [start] if one_line else count(start):
                line = self._peek(index)
                characters += len(line or "")
                if line is None or characters > files.LARGEST_TEXT:
                    return
                lines.append(line)
                yield line

        try:
            cells = next(csv.reader(feed(), delimiter=self._delimiter, strict=True, skipinitialspace=True), None)
        except csv.Error:
            cells = None
        return _QuotedRow(cells, lines)

    def _split_plainly(self, line: str) -> list[str]:
        return line.removesuffix("\n").split(self._delimiter)

    def _peek(self, index: int) -> str | None:
        """Return a line that is not yet part of a row, or None past the end."""
        while len(self._ahead) <= index:
            line = next(self._lines, None)
            if line is None:
                return None
            self._ahead.append(line)
        return self._ahead[index][1]
