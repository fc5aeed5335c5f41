"""JSON and JSON Lines: parse the documents, and gather their records into tables."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from veildex.errors import InputFileError
from veildex.files.cells import Kind, kind_of
from veildex.files.headings import is_called
from veildex.files.layout import Layout
from veildex.files.sources import PAUSE
from veildex.files.table import Table, chunks
from veildex.files.unwrap import Record, Unwrapper

_BATCH_ROWS = 512  # As Python objects, numbers take four times the room.


def json_tables(file: str, lines: Iterator[str], layout: Layout) -> Iterator[Table]:
    return record_tables(file, _numbered_records(file, lines, layout))


def record_tables(file: str, records: Iterable[tuple[int, Record] | None]) -> Iterator[Table]:
    keys: dict[str | int, None] = {}  # They only grow, so a column keeps its index from table to table.
    for chunk in chunks(records, _BATCH_ROWS):
        keys |= dict.fromkeys(chain.from_iterable(record for _, record in chunk))
        names = [key if isinstance(key, str) else "" for key in keys]
        columns = [[record.get(key) for _, record in chunk] for key in keys]
        yield Table(file, names, [row for row, _ in chunk], columns)


def parse(file: str, text: str, line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"{file}, row {line + error.lineno - 1}, column {error.colno}"
        raise InputFileError(f"{place}: this is not valid JSON ({error.msg})") from None
    except KeyError as error:
        raise InputFileError(
            f"{file}: the key {error} appears twice in an object from row {line}; "
            "give a subject with several embeddings a list of them"
        ) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise KeyError(next(key for key, _ in pairs if members.pop(key, pairs) is pairs))
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _documents(file: str, lines: Iterator[str]) -> Iterator[tuple[int | None, Any] | None]:
    """Each line of JSON Lines with its number, or the only document with none. None is a pause."""
    row, first = next((row, line) for row, line in enumerate(filter(None, lines), 1) if line.strip())
    try:
        document = parse(file, first, row)
    except InputFileError:
        text = "".join(chain([first], lines)).strip()
        is_printed_array = "," not in text and kind_of(text) is Kind.VECTOR  # by NumPy
        yield None, text if is_printed_array else parse(file, text, row)
        return
    following = list(islice(lines, 1))
    yield row if following else None, document
    for line in chain(following, lines):
        if line == PAUSE:
            yield None
        else:
            row += 1
            if line.strip():
                yield row, parse(file, line.rstrip(), row)


def _numbered_records(file: str, lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, Record] | None]:
    unwrapper, unseen = Unwrapper(file, layout), {*layout.group_columns, *layout.attribute_columns}
    for item in _documents(file, lines):
        if item is None:
            if not unseen:  # A key that an option names may be missing from the first records.
                yield None
            continue
        row, document = item
        if row is None and document == []:
            return
        for count, record in enumerate(unwrapper.records(document, layout.subjects_from == "keys"), 1):
            if unseen:
                unseen = {name for name in unseen if not any(is_called(str(key), name) for key in record)}
            yield row or count, record
