"""JSON and JSON Lines: flatten the usual shapes of document into records, and those into tables."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from veildex.errors import InputFileError
from veildex.files.layout import Layout
from veildex.files.table import EMBEDDING_NAME, SUBJECT_NAME, Kind, Table, chunks, is_named, kind_of

_BATCH_ROWS = 512  # As Python objects, numbers take four times the room.
_WRAPPERS = ("data", "faces", "items", "records", "result", "results", "rows")

Record = dict[Any, Any]  # A key is a name or, for a cell that has none, a position.


def json_tables(file: str, lines: Iterator[str], layout: Layout) -> Iterator[Table]:
    return record_tables(file, _numbered_records(file, lines, layout))


def record_tables(file: str, records: Iterable[tuple[int, Record]]) -> Iterator[Table]:
    keys: dict[str | int, None] = {}  # They only grow, so a column keeps its index from table to table.
    for chunk in chunks(records, _BATCH_ROWS):
        keys |= dict.fromkeys(key for _, record in chunk for key in record)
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


def _numbered_records(file: str, lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, Record]]:
    filled = ((row, line.rstrip()) for row, line in enumerate(lines, 1) if line.strip())
    row, first = next(filled)
    try:
        document = parse(file, first, row)
    except InputFileError:
        text = "".join(chain([first, "\n"], lines))
        # One array as NumPy prints it is not JSON, but reads as a list in a cell.
        printed = kind_of(text.strip(), layout) is Kind.VECTOR and "," not in text
        document = [{0: text.strip()}] if printed else parse(file, text, row)
    else:
        if second := next(filled, None):
            for number, line in chain([(row, first), second], filled):
                yield from ((number, record) for record in _records(file, parse(file, line, number), layout))
            return
    yield from enumerate(_records(file, document, layout), 1)


def _records(file: str, value: Any, layout: Layout) -> Iterator[Record]:
    if isinstance(value, dict):
        yield from _object_records(file, value, layout)
    elif not isinstance(value, list) or not value:
        yield {0: value}
    elif isinstance(value[0], list | dict) or kind_of(value[0], layout) is Kind.VECTOR:
        for item in value:
            yield from [item] if isinstance(item, dict) else _records(file, item, layout)
    elif any(kind_of(end, layout) in (Kind.TEXT, Kind.VECTOR) for end in (value[0], value[-1])):
        yield dict(enumerate(value))
    else:
        yield {0: value}


def _object_records(file: str, members: dict[Any, Any], layout: Layout) -> Iterator[Record]:
    nested = {key: value for key, value in members.items() if isinstance(value, list | dict)}
    if layout.subjects_from != "keys":
        named = [key for key in members if names_values(key, layout)]
        if named and _holds_rows(members[named[0]], layout):
            yield from _column_records(file, nested, named[0])
            return
        lists = [key for key, value in nested.items() if _holds_rows(value, layout)]
        wrappers = [key for key in lists if key.lower() in _WRAPPERS]
        scalars = any(value is not None for key, value in members.items() if key not in nested)
        if len(wrappers) == 1 == len(lists) and not named:
            yield from _records(file, members[wrappers[0]], layout)
            return
        if named or scalars or any(is_named(SUBJECT_NAME, key) and key not in lists for key in members):
            yield members
            return
        if len(members) == 1 == len(lists) and len(members[lists[0]]) > 1:
            # One key over many embeddings is as likely a wrapper as a subject.
            yield from _records(file, members[lists[0]], layout)
            return
    for key, value in members.items():
        for record in [value] if isinstance(value, dict) else _records(file, value, layout):
            yield {"key": key} | {"embedding" if name == 0 else name: cell for name, cell in record.items()}


def names_values(key: str, layout: Layout) -> bool:
    asked = [name.casefold() for name in layout.embedding_columns]
    return key.casefold() in asked or (not asked and is_named(EMBEDDING_NAME, key))


def _holds_rows(value: Any, layout: Layout) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    first = next(iter(items), None)
    return isinstance(first, list | dict) or kind_of(first, layout) is Kind.VECTOR


def _column_records(file: str, members: dict[str, Any], main: str) -> Iterator[Record]:
    """An object of columns: lists or, as pandas writes them, objects by index."""
    values = members[main]
    if isinstance(values, dict):
        columns = {name: cells for name, cells in members.items() if isinstance(cells, dict)}
        if not any(values.keys() == cells.keys() for name, cells in columns.items() if name != main):
            columns = {"index": {key: key for key in values}, main: values}
        yield from ({name: cells.get(key) for name, cells in columns.items()} for key in values)
    elif isinstance(values[0], dict):
        yield from values
    else:
        names = parallel(file, {name: len(cells) for name, cells in members.items()}, main)
        names = [name for name in names if isinstance(members[name], list)]
        yield from ({name: members[name][row] for name in names} for row in range(len(values)))


def parallel(file: str, lengths: dict[str, int], main: str) -> list[str]:
    """The members that have an item for each row of `main`. Labels must."""
    for name, length in lengths.items():
        if length != lengths[main] and is_named(SUBJECT_NAME, name):
            raise InputFileError(f"{file}: {main!r} has {lengths[main]:,} rows, but {name!r} has {length:,}")
    return [name for name, length in lengths.items() if length == lengths[main]]
