"""The one reader of input files: JSONL, JSON, CSV, Parquet, any of them gzipped, or rows in memory."""

import csv
import gzip
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

from shunt.core.data.cells import decode_arrow, from_pandas, parse_cell
from shunt.core.data.large_logs import some_lines
from shunt.core.errors import InputError

log = logging.getLogger("shunt")

MAX_FILE_BYTES = 512 << 20
MAX_ROWS = 2_000_000

FilePath = str | os.PathLike[str]
Source = FilePath | Iterable[Mapping[str, Any]]

_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` have a byte-order mark in the middle
_DELIMITERS = ",;\t|"


@lru_cache(maxsize=1024)
def fold(column: object) -> str:
    """A column's name without the differences of spelling: 'Task ID' is 'task_id'."""
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())


@dataclass(frozen=True)
class Row:
    values: dict[str, Any]
    where: str  # "file:line"
    all_text: bool = False  # from a CSV file, whose cells have no types
    null_padded: bool = False  # from Arrow, which fills the keys that an object lacks with null
    arrow_types: Mapping[str, Any] = field(default_factory=dict)  # of a Parquet file's columns that hold JSON text

    def get(self, *names: str) -> Any:
        """The value of the first of these columns that the row fills, in any letter case, or None."""
        for name in names:
            columns = [column for column in self.values if fold(column) == name]
            filled = [self.values[column] for column in columns if self.values[column] is not None]
            if len(filled) > 1:
                raise self.error(f"the columns {columns} all mean `{name}`. Keep one.")
            if filled and not (self.all_text and filled[0] == ""):
                return filled[0]
        return None

    def text(self, *names: str) -> str:
        """As `get`, for a column of text; empty where the row does not fill it."""
        value = self.get(*names)
        if value is not None and not isinstance(value, str):
            raise self.error(f"`{names[0]}` must be text, not {type(value).__name__}. Put it in quotes.")
        return value or ""

    def nested(self, *names: str) -> Any:
        """As `get`, for a column that may hold a list or an object, which a CSV cell spells as JSON or as Python."""
        value = self.get(*names)
        for column, kind in self.arrow_types.items():
            if value is self.values[column]:
                return decode_arrow(value, kind)
        try:
            return parse_cell(value) if self.all_text and value else from_pandas(value)
        except (ValueError, RecursionError) as error:
            raise self.error(f"`{names[0]}`: {error}.") from None

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}: {problem}")

    def missing(self, column: str, fix: str = "Add it.") -> InputError:
        if column in map(fold, self.values):
            return self.error(f"`{column}` is empty. {fix}")
        return self.error(f"no `{column}` in this row, whose columns are {list(self.values)!r:.300}. {fix}")


def read_rows(source: Source, may_be_cut: bool = False, every: int = 1) -> list[Row]:
    """Every row of a file, or of an iterable of mappings such as a `datasets.Dataset`.

    `may_be_cut` is for a log, in which a killed run can leave half a last line. Of a large one with a row on each
    line, one part in `every` is read.
    """
    if isinstance(source, str | os.PathLike):
        name, found = str(source), _file_rows(Path(source), may_be_cut, every)
    elif isinstance(source, Mapping):
        raise InputError(f"Expected rows, got a mapping of {list(source)!r:.200}. Pass one split, or a list.")
    elif isinstance(source, Iterable):
        from_arrow = hasattr(source, "features")
        name, found = "The data", (_row(item, f"row {n}", from_arrow) for n, item in enumerate(source, 1))
    else:
        raise InputError(f"Expected a file name or rows, got {type(source).__name__}.")
    rows = list(islice(found, MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"{name} has more than {MAX_ROWS:,} rows, the limit. Use a part of it.")
    if not rows:
        raise InputError(f"{name} has no rows. Add at least one.")
    return rows


def read_text(path: FilePath) -> str:
    """A file's text with Unix line ends, from UTF-8, or from UTF-16 or UTF-32 with a byte-order mark."""
    return _decode(_read_bytes(Path(path)), Path(path))


def _read_bytes(path: Path) -> bytes:
    too_large = InputError(f"{path} holds more than {MAX_FILE_BYTES >> 20} MiB, the limit. Use a part of it.")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise too_large
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            # In pieces, since one `read` would reserve the whole limit.
            data = b"".join(islice(iter(partial(stream.read, 1 << 20), b""), (MAX_FILE_BYTES >> 20) + 1))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise too_large
    return data


def _decode(data: bytes, path: Path) -> str:
    if data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a workbook or a zip archive. Save its table as CSV or JSONL.")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}:{line}: a NUL byte, so this is not UTF-8 text. Save the file as UTF-8.")
    return text.removesuffix("\x1a")  # how DOS tools end a file


def _file_rows(path: Path, may_be_cut: bool, every: int) -> Iterator[Row]:
    data = b"".join(some_lines(path, every)) if every > 1 else _read_bytes(path)
    if data.startswith(b"PAR1"):
        return _parquet_rows(data, path)
    text = _decode(data, path)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[")):
        return _json_rows(text, path, may_be_cut)
    return _csv_rows(text, path)


def _row(item: object, where: str, null_padded: bool = False) -> Row:
    if not isinstance(item, Mapping):
        raise InputError(f"{where}: a row must be an object with named columns, not {item!r:.60}.")
    return Row(dict(item), where, null_padded=null_padded)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {mode(key for key, _ in pairs)!r} appears twice")
    return values


def _json_rows(text: str, path: Path, may_be_cut: bool) -> Iterator[Row]:
    """Objects one after another or in one array, taken singly so that each knows its line."""

    def skip_space(start: int) -> int:
        match = _SPACE.match(text, start)
        return match.end() if match else start

    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
    position = skip_space(0)
    in_array = text.startswith("[", position)
    position += in_array
    line, counted = 1, 0  # `line` is the line of the position `counted`
    while (position := skip_space(position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            in_array, position = False, position + 1
            continue
        try:
            item, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            if may_be_cut and line > 1 and not in_array and text.find("\n", position) < 0:
                log.warning("%s:%d: the last line is cut short, so it is left out.", path, line)
                return
            raise InputError(
                f"{path}:{line}: this row is not valid JSON ({error.msg}: line {error.lineno}, "
                f"column {error.colno}). Correct or remove it."
            ) from None
        except RecursionError:
            raise InputError(f"{path}:{line}: this row is nested too deeply. Correct or remove it.") from None
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}. Correct or remove this row.") from None
        yield _row(item, f"{path}:{line}")
        position = skip_space(position)
        position += text.startswith(",", position)
    if in_array:
        raise InputError(f"{path}:{line}: the file ends before its closing ']'. Was it cut short?")


def _csv_rows(text: str, path: Path) -> Iterator[Row]:
    if declared := re.match(r"sep=(.)\n", text):  # Excel's way to name the delimiter
        text = text[declared.end() - 1 :]
    # Go by the header alone, unlike csv.Sniffer: cells of code and prose are full of delimiters and of spaces.
    first_line = text.lstrip().partition("\n")[0]
    delimiter = declared[1] if declared else max(_DELIMITERS, key=first_line.count)
    spaced = first_line.count(f"{delimiter} ") == first_line.count(delimiter) > 0
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, spanned, line = f"{path}:{line}", lines[line - 1 : reader.line_num], reader.line_num + 1
            if delimiter == "\t" and _are_whole_rows(spanned, len(header)):
                raise InputError(
                    f"{where}: a quote opens here and closes on line {line - 1}, yet each of these lines looks like "
                    'a row of its own. If they are, write a cell that starts with a quote as """a"" b", or use JSONL.'
                )
            stripped = [cell.strip() for cell in cells]
            if not any(stripped):
                continue
            if not header:
                header = stripped
                if header.count(commonest := mode(filter(None, header))) > 1:
                    raise InputError(f"{where}: the header names the column {commonest!r} twice. Rename one.")
            elif stripped == header:
                raise InputError(f"{where}: the header appears again. Remove this line.")
            else:
                yield _csv_row(header, cells, where)
    except csv.Error as error:
        raise InputError(f"{path}:{line}: this row is not valid CSV ({error}). Check its quotes.") from None


def _are_whole_rows(lines: list[str], width: int) -> bool:
    """Whether one quoted row is really several: in unquoted TSV, a `"` that starts a cell swallows the next rows."""
    rows = [line.split("\t") for line in lines if line.strip()]
    # Code in a quoted cell has tabs too, but at the start of its lines.
    return len(rows) > 1 and width > 1 and all(len(cells) == width and cells[0] for cells in rows)


def _csv_row(header: list[str], cells: list[str], where: str) -> Row:
    named = max(index for index, name in enumerate(header) if name) + 1  # Spreadsheets add nameless columns at the end.
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise InputError(
            f"{where}: {len(cells)} cells under a header of {named}, {header[:named]!r:.200}. The header "
            "must be the first line, every row needs all its cells, and a cell that holds the delimiter "
            "needs double quotes."
        )
    return Row({name: cell for name, cell in zip(header, cells, strict=False) if name}, where, all_text=True)


def _parquet_rows(data: bytes, path: Path) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{path} is a Parquet file, which needs pyarrow: pip install pyarrow") from None
    number = unpacked = 0
    try:
        for batch in pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).iter_batches(batch_size=256):
            unpacked += batch.nbytes
            if unpacked > MAX_FILE_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_FILE_BYTES >> 20} MiB. Use a part of it.")
            with_json = {column.name: column.type for column in batch.schema if "arrow.json" in str(column.type)}
            for values in batch.to_pylist():
                number += 1
                yield Row(values, f"{path}:{number}", null_padded=True, arrow_types=with_json)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({error}). Copy it again.") from None
