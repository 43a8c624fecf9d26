"""Read a Parquet file's rows in batches, with pyarrow from the `parquet` extra."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jblend.errors import JblendError
from jblend.host import files

BATCH_ROWS = 256
BUFFER_BYTES = 2**20  # without a buffer, pyarrow reads a row group's whole column at once

Row = dict[str, Any]
ColumnPicker = Callable[[list[str]], list[str]]


def read_rows(path: Path, pick_columns: ColumnPicker | None = None) -> Iterator[tuple[int, Row | JblendError]]:
    """Yield each row's number, from 1, with its cells by column or with the error that spoils it.

    Damage inside a row group gives one error for the rest of that group. A file that cannot be opened raises.

    Args:
        path: The file.
        pick_columns: Given the names of all columns, returns those to read. By default all are read.
    """
    try:
        import pyarrow.parquet
    except ImportError:
        raise JblendError(f'{path} is Parquet, which needs pyarrow: pip install "jblend[parquet]"') from None
    with files.reporting_errors("read", path), path.open("rb") as file:
        try:
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            names = table.schema_arrow.names
        except _read_errors() as error:
            raise JblendError(f"{path} is not a readable Parquet file: {error}") from None
        columns = pick_columns(names) if pick_columns else None
        first_number = 1
        for group in range(table.num_row_groups):
            row_count = table.metadata.row_group(group).num_rows
            batches = table.iter_batches(BATCH_ROWS, row_groups=[group], columns=columns)
            yield from _group_rows(batches, range(first_number, first_number + row_count))
            first_number += row_count


def _group_rows(batches: Iterator[Any], numbers: range) -> Iterator[tuple[int, Row | JblendError]]:
    """Yield the rows of one row group, which have these numbers."""
    number = numbers.start
    try:
        for batch in batches:
            for row in _batch_rows(batch):
                yield number, row
                number += 1
        if number < numbers.stop:  # pyarrow ends quietly at some damaged page headers
            raise ValueError("its rows end early")
    except _read_errors() as error:
        cause = " ".join(str(error).split())
        yield number, JblendError(f"the file is damaged from here to row {numbers.stop - 1}: {cause}")


def _batch_rows(batch: Any) -> list[Row | JblendError]:
    """Convert a batch to Python. If that fails, convert each row alone, so that a bad one spoils no other."""
    try:
        return batch.to_pylist()
    except _read_errors() as error:
        if batch.num_rows > 1:
            return [row for index in range(batch.num_rows) for row in _batch_rows(batch.slice(index, 1))]
        cause = "its text is not UTF-8" if isinstance(error, UnicodeError) else f"it cannot be read: {error}"
        return [JblendError(cause)]


def _read_errors() -> tuple[type[Exception], ...]:
    """Return what pyarrow raises for a bad file."""
    import pyarrow

    return pyarrow.ArrowException, OSError, ValueError, OverflowError
