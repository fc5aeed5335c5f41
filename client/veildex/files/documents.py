"""JSON and JSON Lines: unwrap each document, at any depth, into a flat record for each embedding."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from veildex.errors import InputFileError
from veildex.files.cells import Kind, kind_of
from veildex.files.headings import (
    ONLY_KEY,
    OUTER,
    counts_up,
    is_called,
    means,
    names_values,
    numbered_runs,
    refuse_if_a_name,
)
from veildex.files.layout import Layout
from veildex.files.sources import PAUSE
from veildex.files.table import Record, parallel_columns

_VALUE = (Kind.WHOLE, Kind.FRACTION, Kind.EMPTY)
_NO_VALUE = ("n/a", "N/A", "NA", "null", "None")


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
        raise KeyError(Counter(key for key, _ in pairs).most_common(1)[0][0])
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


def json_records(file: str, lines: Iterator[str], layout: Layout) -> Iterator[tuple[int, Record] | None]:
    unwrapper, unseen = _Unwrapper(file, layout), {*layout.group_columns, *layout.attribute_columns}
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


class _Unwrapper:
    """Brings out every field that might be the subject, keys too, and leaves the choice to `columns`."""

    def __init__(self, file: str, layout: Layout) -> None:
        self.file, self.layout = file, layout

    def records(self, value: Any, by_key: bool = False) -> Iterator[Record]:
        value = _typed_array_as_list(value)
        if isinstance(value, dict):
            yield from self._of_object(value, by_key)
        elif self._is_list_of_records(value):
            for item in value:
                yield from self.records(item, by_key)
        elif isinstance(value, list) and value and not self._is_vector(value):
            yield _flat(dict(enumerate(value)))  # A row, such as ["Ann", [0.1, 0.2]].
        else:
            yield {0: value}

    def _of_object(self, members: Record, by_key: bool) -> Iterator[Record]:
        if by_key and not _wraps_one_object(members):
            return self._by_key(members, "key")
        if frame := self._pandas_records(members):
            return map(_flat, frame)
        named = [key for key in members if names_values(key, self.layout.embedding_columns)]
        if len(named) == 1 and self._is_vector(members[named[0]]):  # By far the commonest.
            if named[0].istitle() and not self.layout.embedding_columns:
                lists = {str(key): each for key, each in members.items() if isinstance(each, list)}
                as_long = (key for key, each in lists.items() if len(each) == len(members[named[0]]))
                refuse_if_a_name(self.file, named[0], as_long)
            return iter([_flat(members)])
        named = [key for key in named if self._holds_vectors(key, members[key])]
        holders = named or self._unnamed_holders(members)
        has_fields = any(members[key] not in (None, [], {}) for key in members.keys() - holders)
        is_wrapper = len(holders) == 1 and _is_field(holders[0])
        if holders and not (named or has_fields or is_wrapper):
            return self._by_key(members, "key" if len(members) > 1 else ONLY_KEY)
        if all(self._is_vector(members[key]) for key in holders):
            return iter([_flat(members)])
        if len(holders) == 1:
            return self._under(holders[0], members, by_key)
        if named:
            raise InputFileError(f"{self.file}: the values could be any of {named}; give --embedding-columns")
        nested = {key: value for key, value in members.items() if isinstance(value, list | dict)}
        fields = {f"{OUTER}{key}": value for key, value in members.items() if key not in nested}
        return (_merged(fields, record) for record in self._by_key(nested, "key"))

    def _by_key(self, members: Record, column: str) -> Iterator[Record]:
        for key, value in members.items():
            for record in self.records(value):
                yield _merged({column: key}, {"embedding": record[0]} if record.keys() == {0} else record)

    def _under(self, holder: str, members: Record, by_key: bool) -> Iterator[Record]:
        """The records under `holder`, each with the other fields, and its own item of any parallel list."""
        fields = _flat({key: value for key, value in members.items() if key != holder})
        items, columns = [members[holder]], {}
        if self._is_list_of_records(members[holder]):
            items = members[holder]
            lists = {key: each for key, each in fields.items() if isinstance(each, list)}
            if any(means("subject", key) for key in fields.keys() - lists.keys()):  # One person's groups.
                lists = {key: each for key, each in lists.items() if key not in self.layout.group_columns}
            columns = parallel_columns(self.file, lists | {holder: items}, holder, self.layout)
        for row, item in enumerate(items):
            own = _flat(fields | {key: column[row] for key, column in columns.items() if key != holder})
            for record in self.records(item, by_key):
                if record.keys() == {0}:
                    yield own | {holder: record[0]}
                else:
                    yield _merged({f"{OUTER}{key}": value for key, value in own.items()}, record)

    def _unnamed_holders(self, members: Record) -> list[str]:
        """The members that lead to embeddings or, failing those, to records."""
        if holders := [key for key, value in members.items() if self._holds_vectors(key, value)]:
            # A member built like one of these is a person too, though called Box, or with no face found.
            build = _build(members[holders[0]])
            alike = [key for key, value in members.items() if build and _build(value) == build]
            return list(dict.fromkeys(holders + [key for key in alike if not means("subject", key)]))
        if all(isinstance(value, dict) for value in members.values()):
            return list(members)
        lists = [key for key, value in members.items() if self._is_list_of_records(value)]
        return [key for key in lists if _is_field(key) or len(members) == 1][:1]

    def _holds_vectors(self, key: str, value: Any) -> bool:
        if means("geometry", key):
            return False
        if isinstance(value, list) and Kind.FRACTION in map(kind_of, value[:2]):  # also ["Ann", 0.1, 0.2]
            return True
        if self._is_vector(value):
            return not means("subject", key)  # Whole numbers may be labels.
        if not isinstance(value, list | dict):
            return False
        members = value.items() if isinstance(value, dict) else (("", item) for item in value)
        return any(self._holds_vectors(*member) for member in members)

    def _is_vector(self, value: Any) -> bool:
        value = _typed_array_as_list(value)
        if not isinstance(value, list):
            return isinstance(value, str) and kind_of(value, self.layout.templates) is Kind.VECTOR
        return bool(value) and self._is_number_or_gap(value[0]) and self._is_number_or_gap(value[-1])

    def _is_number_or_gap(self, cell: Any) -> bool:
        return isinstance(cell, float) or cell in _NO_VALUE or kind_of(cell, self.layout.templates) in _VALUE

    def _is_list_of_records(self, value: Any) -> bool:
        """A lone embedding counts as a record, and so does a lone subject where there are no embeddings."""
        if not isinstance(value, list) or not value:
            return False
        ends = [value[0]] if value[-1] is None else [value[0], value[-1]]
        is_list_of_names = self.layout.details_only and not any(isinstance(end, list | dict) for end in ends)
        return is_list_of_names or all(isinstance(end, list | dict) or self._is_vector(end) for end in ends)

    def _pandas_records(self, members: Record) -> Iterator[Record] | None:
        """The rows of a frame as `to_json` writes it: split, or as an object by index for each column."""
        if members.keys() - {"index"} == {"columns", "data"}:
            names = list(map(str, members["columns"]))
            rows = zip(members.get("index", range(len(members["data"]))), members["data"], strict=True)
            return ({"index": key} | dict(zip(names, row, strict=True)) for key, row in rows)
        first = next(iter(members.values()), None)
        if len(members) < 2 or not isinstance(first, dict) or not first:
            return None
        is_grid = all(isinstance(each, dict) and each.keys() == first.keys() for each in members.values())
        if is_grid and self._is_by_column(members, first):
            return ({"index": key} | {name: column[key] for name, column in members.items()} for key in first)
        return None

    def _is_by_column(self, members: Record, first: Record) -> bool:
        if any(names_values(key, self.layout.embedding_columns) for key in first):
            return False
        if any(names_values(key, self.layout.embedding_columns) or means("subject", key) for key in members):
            return True
        kinds = [kind_of(cell) for cell in first.values()]
        if Kind.VECTOR in kinds or kinds.count(Kind.FRACTION) <= len(kinds) / 2:
            return False
        if self.layout.embeddings_in:
            return self.layout.embeddings_in == "columns"
        if _name_values(members) == _name_values(first):
            raise InputFileError(
                f"{self.file}: either level of keys could be the subjects; give --subjects-from keys if the "
                "outer ones are, or --embeddings-in columns if the inner ones are, as pandas writes them"
            )
        return _name_values(members)


def _is_field(key: str) -> bool:
    """Whether this key is surely no person's name."""
    return means("wrapper", key) or means("embedding", key) or means("subject", key)


def _build(value: Any) -> Any:
    """An object's keys, or the length of the innermost list of fractions."""
    if isinstance(value, list) and value:
        return len(value) if isinstance(value[0], float) else _build(value[0])
    return value.keys() if isinstance(value, dict) else None


def _wraps_one_object(members: Record) -> bool:
    nested = [key for key, value in members.items() if isinstance(value, list | dict)]
    return len(nested) == 1 and _is_field(nested[0]) and isinstance(members[nested[0]], dict)


def _name_values(keys: Iterable[str]) -> bool:
    """Whether these run as e1, e2, e3 do. Padded numbers, as in p001, are more likely people's."""
    runs = numbered_runs({index: key for index, key in enumerate(keys) if not re.search(r"(?<!\d)0\d", key)})
    return any(counts_up([str(number) for number, _ in run]) for run in runs)


def _typed_array_as_list(value: Any) -> Any:
    """JavaScript writes a Float32Array as {"0": 0.1, "1": 0.2}."""
    if isinstance(value, dict) and isinstance(value.get("0"), int | float) and counts_up(list(value)):
        return list(value.values())
    return value


def _flat(members: Record) -> Record:
    """With {"payload": {"name": ...}} as {"payload.name": ...}."""
    record: Record = {}
    for key, value in members.items():
        if isinstance(value, dict) and isinstance(value := _typed_array_as_list(value), dict):
            record |= {f"{key}.{name}": cell for name, cell in _flat(value).items()}
        else:
            record[key] = value
    return record


def _merged(outer: Record, inner: Record) -> Record:
    """Neither hides a field of the other."""
    return outer | {f"inner.{key}" if key in outer else key: value for key, value in inner.items()}
