"""Find the embeddings among named members, be they JSON's or stored arrays, and unwrap JSON into records."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from veildex.errors import InputFileError
from veildex.files.cells import NUMERIC, Kind, kind_of
from veildex.files.headings import ONLY_KEY, OUTER, counts_up, is_called, is_detail, is_field, means
from veildex.files.layout import Layout
from veildex.files.sources import PAUSE
from veildex.files.table import SAMPLE_ROWS, Record


def names_values(key: str, layout: Layout) -> bool:
    if layout.embedding_columns:
        return any(is_called(key, name) for name in layout.embedding_columns)
    return means("embedding", key, whole=True)


def _shape(value: Any, layout: Layout) -> tuple[int, ...]:
    """The shape of the first numbers within a value, at any depth, or () if there are none."""
    if isinstance(value, dict):
        numbered = sum(key[-1:].isdigit() and isinstance(cell, int | float) for key, cell in value.items())
        if numbered > 2 or any(names_values(key, layout) and not value[key] for key in value):
            return (1, numbered)  # A field for each value, or a person with no face found.
        value = [member for key, member in value.items() if not means("geometry", key)]
    elif hasattr(value, "shape"):
        return value.shape if value.dtype.kind in "biufV" and value.shape != (1,) else ()
    elif isinstance(value, list) and any(kind_of(cell) in NUMERIC for cell in value[:2]):
        return (len(value),)
    if not isinstance(value, list):
        return (1,) if isinstance(value, str) and kind_of(value, layout.templates) is Kind.VECTOR else ()
    return next(((len(value), *shape) for item in value[:SAMPLE_ROWS] if (shape := _shape(item, layout))), ())


def find_holders(members: Record, layout: Layout) -> list[str]:
    """The members that could hold the embeddings. One as wide as those may be a person's, so it counts."""
    named = [key for key in members if names_values(key, layout)]
    named = [key for key in named if hasattr(members[key], "shape") or _shape(members[key], layout)]
    could_be_person = named and named[0].istitle() and _shape(members[named[0]], layout)  # Rep, beside Ann
    if named and (layout.embedding_columns or not could_be_person):
        return named
    shapes = {key: shape for key, value in members.items() if (shape := _shape(value, layout))}
    likely = [key for key in shapes if not means("geometry", key)]
    likely = named[:1] or [key for key in likely if not (is_detail(key) or means("subject", key))] or likely
    main = max((shapes[key] for key in likely), key=lambda shape: (len(shape) > 1, shape[-1]), default=(-1,))
    if len(main) > 1:  # Beside a matrix, labels and the like are columns.
        shapes = {key: shape for key, shape in shapes.items() if len(shape) > 1 or not is_field(key)}
    rivals = {key for key in likely + named if shapes.get(key) != main[:1]}
    return [key for key in shapes if key in rivals or shapes[key][-1] == main[-1]]


def only_holder(file: str, holders: list[str]) -> str:
    if len(holders) != 1:
        raise InputFileError(
            f"{file}: expected the embeddings under one of {holders[:8]}; name it with --embedding-columns, "
            "or give --subjects-from keys if these are subjects"
        )
    return holders[0]


def parallel_columns(file: str, members: Record, main: str, rows: int, layout: Layout) -> Record:
    """The members that have an item for each row of `main`. Labels must."""
    for name, member in () if layout.subject_column or layout.labels else members.items():
        if means("class names", name) and not (layout.probes or members.keys() & {"subject", "subjects"}):
            raise InputFileError(f"{file}: labels may index {name!r}; give --labels FILE or --subject-column")
        if len(member) != rows and means("subject", name):
            raise InputFileError(f"{file}: {main!r} has {rows:,} rows, but {name!r} has {len(member):,}")
    return {name: member for name, member in members.items() if len(member) == rows}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def parse(file: str, text: str, line: int) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"{file}, row {line + error.lineno - 1}, column {error.colno}"
        raise InputFileError(f"{place}: this is not valid JSON ({error.msg})") from None
    except KeyError as error:
        raise InputFileError(
            f"{file}: the key {error} appears twice in an object from row {line}; "
            "give a subject with several embeddings a list of them"
        ) from None


def json_records(file: str, lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, Record] | None]:
    """Each record with its line in JSON Lines, or its count in a lone document. None is a pause."""
    by_key = layout.subjects_from == "keys"
    row, text = next((row, line) for row, line in enumerate(filter(None, lines), 1) if line.strip())
    try:
        document = parse(file, text, row)
    except InputFileError:
        text = "".join(chain([text], lines)).strip()
        is_printed_array = "," not in text and kind_of(text) is Kind.VECTOR  # by NumPy
        document = text if is_printed_array else parse(file, text, row)
    following, text = list(islice(lines, 1)), ""
    for count, record in enumerate(_unwrap(file, document, layout, by_key) if document != [] else (), 1):
        yield row if following else count, record
    for line in chain(following, lines):
        row += line != PAUSE
        if line == PAUSE:
            yield None
        elif line.strip():
            yield from ((row, record) for record in _unwrap(file, parse(file, line, row), layout, by_key))


def _unwrap(file: str, value: Any, layout: Layout, by_key: bool) -> Iterator[Record]:
    """A flat record for each embedding, with every field and key that might be its subject."""
    if isinstance(value, dict) and isinstance(value.get("0"), int | float) and counts_up(list(value)):
        value = list(value.values())  # JavaScript writes a Float32Array as {"0": 0.1, "1": 0.2}.
    if isinstance(value, dict):
        yield from _unwrap_object(file, value, layout, by_key)
    elif _is_list_of_records(value, layout):
        yield from (record for item in value for record in _unwrap(file, item, layout, by_key))
    elif isinstance(value, list) and value and (_is_not_a_value(value[0]) or _is_not_a_value(value[-1])):
        yield _flat(dict(enumerate(value)))  # A row, such as ["Ann", [0.1, 0.2]].
    else:
        yield {0: value}


def _is_not_a_value(cell: Any) -> bool:
    return kind_of(cell) not in (*NUMERIC, Kind.EMPTY) and cell not in ("n/a", "N/A", "NA", "null", "None")


def _unwrap_object(file: str, members: Record, layout: Layout, by_key: bool) -> Iterator[Record]:
    """An object is a table by columns, subjects by key, or a record that may have others inside it."""
    if not by_key and (rows := _pandas_rows(file, members, layout)):
        yield from map(_flat, rows)
        return
    holders = find_holders(members, layout) or _holders_of_details(members, layout)
    is_wrapper = len(holders) == 1 and is_field(holders[0])
    has_fields = is_wrapper or any(members[key] not in (None, [], {}) for key in members.keys() - holders)
    if by_key:
        has_fields = is_wrapper and isinstance(members[holders[0]], dict)
    if not has_fields and (by_key or (holders and not any(names_values(key, layout) for key in holders))):
        for key, value in members.items():
            fields = {"key" if by_key or len(members) > 1 else ONLY_KEY: key}
            yield from (_merged(fields, "embedding", each) for each in _unwrap(file, value, layout, False))
    elif not holders:
        yield _flat(members)
    else:
        holder = only_holder(file, holders)
        for fields, item in _items_under(file, members, holder, layout):
            for record in _unwrap(file, item, layout, by_key):
                outer = fields if record.keys() == {0} else {OUTER + key: fields[key] for key in fields}
                yield _merged(outer, holder, record)


def _items_under(file: str, members: Record, holder: str, layout: Layout) -> Iterable[tuple[Record, Any]]:
    """Each item under `holder`, with the other fields and its own cell of any parallel list."""
    fields = _flat({key: value for key, value in members.items() if key != holder})
    if not _is_list_of_records(items := members[holder], layout):
        return [(fields, items)]
    lists = {key: value for key, value in fields.items() if isinstance(value, list)}
    if any(means("subject", key) for key in fields.keys() - lists.keys()):  # One person's groups stay whole.
        lists = {key: value for key, value in lists.items() if key not in layout.group_columns}
    columns = parallel_columns(file, lists, holder, len(items), layout)
    cells = (_flat({key: column[row] for key, column in columns.items()}) for row in range(len(items)))
    return ((fields | own_cells, item) for own_cells, item in zip(cells, items, strict=True))


def _holders_of_details(members: Record, layout: Layout) -> list[str]:
    if all(isinstance(value, dict) for value in members.values()):
        return list(members)
    lists = [key for key, value in members.items() if _is_list_of_records(value, layout)]
    return [key for key in lists if is_field(key) or len(members) == 1][:1]


def _is_list_of_records(value: Any, layout: Layout) -> bool:
    """A lone embedding counts as a record, and so does a lone subject where there are no embeddings."""
    if not isinstance(value, list) or not value or isinstance(value[0], float):
        return False
    ends = (value[0], value[-1] or value[0])
    nested = [isinstance(end, list | dict) or kind_of(end, layout.templates) is Kind.VECTOR for end in ends]
    return all(nested) or (layout.details_only and not any(nested))


def _pandas_rows(file: str, members: Record, layout: Layout) -> list[Record]:
    """The rows of a frame as `to_json` writes it: split, or as an object by index for each column."""
    if "columns" in members and members.keys() - {"index"} == {"columns", "data"}:
        rows = zip(members.get("index", range(len(members["data"]))), members["data"], strict=True)
        names = ["index", *map(str, members["columns"])]
        return [dict(zip(names, [key, *row], strict=True)) for key, row in rows]
    first: Any = next(iter(members.values()), None)
    is_grid = all(isinstance(each, dict) and each.keys() == first.keys() for each in members.values())
    if len(members) < 2 or not is_grid or any(names_values(key, layout) for key in first):
        return []
    if not any(names_values(key, layout) or means("subject", key) for key in members):
        kinds = [kind_of(cell) for cell in first.values()]
        if Kind.VECTOR in kinds or kinds.count(Kind.FRACTION) <= len(kinds) / 2:
            return []
        if layout.embeddings_in != "columns":
            raise InputFileError(
                f"{file}: either level of keys could be the subjects; give --subjects-from keys if the "
                "outer ones are, or --embeddings-in columns if the inner ones are, as pandas writes them"
            )
    return [{"index": key} | {name: column[key] for name, column in members.items()} for key in first]


def _flat(members: Record) -> Record:
    """With {"payload": {"name": ...}} as {"payload.name": ...}."""
    record = {key: value for key, value in members.items() if not isinstance(value, dict)}
    for key in filter(lambda key: key not in record, members):
        record |= {f"{key}.{name}": cell for name, cell in _flat(members[key]).items()}
    return record


def _merged(outer: Record, heading: str, inner: Record) -> Record:
    """Neither hides a field of the other. A bare embedding gets the `heading`."""
    if inner.keys() == {0}:
        return outer | {heading: inner[0]}
    return outer | {f"inner.{key}" if key in outer else key: value for key, value in inner.items()}
