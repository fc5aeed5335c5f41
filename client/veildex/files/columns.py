"""Decide which columns hold the values and which the subject, or name the option that would."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from veildex.errors import InputFileError
from veildex.files.layout import Layout
from veildex.files.table import EMBEDDING_NAME, SUBJECT_NAME, Kind, Table, is_named, kind_of, number

_NUMBERED = re.compile(r"(.*?)(\d+)\W?")
_INDEX_NAME = re.compile(r"|index|unnamed: \d+|__index_level_\d+__", re.I)
_KINDS_BY_RANK = (Kind.VECTOR, Kind.FRACTION, Kind.TEXT, Kind.OTHER, Kind.WHOLE, Kind.EMPTY)


@dataclass(frozen=True)
class Roles:
    values: list[int]
    subject: int | None
    groups: list[int]
    attributes: list[int]


def assign_roles(table: Table, layout: Layout) -> Roles:
    groups = [find(table, name, "--group-column") for name in layout.group_columns]
    attributes = [find(table, name, "--attribute-column") for name in layout.attribute_columns]
    values = [index for name in layout.embedding_columns for index in _find_range(table, name)]
    subject = None
    if layout.subject_column and not layout.labels:
        subject = find(table, layout.subject_column, "--subject-column")
    if subject in values or len(set(values)) < len(values):
        raise InputFileError(f"{table.file}: --embedding-columns includes the subject, or a column twice")

    sample = table.sample()
    taken = {subject, *groups, *attributes, *values}
    free = {index: _kind(cells, layout) for index, cells in enumerate(sample) if index not in taken}
    values = values or _value_columns(table, sample, free, layout)
    if subject is None and not layout.labels and layout.subjects_from in (None, "keys"):
        # A column kept as an attribute may still be the one that is called the subject.
        named = {index: Kind.TEXT for index in attributes if table.names[index].lower() == "subject"}
        spare = {index: free[index] for index in sorted(free.keys() - set(values))}
        subject = _subject_column(table, sample, spare | named, layout)
    return Roles(values, subject, groups, attributes)


def find(table: Table, name: str, flag: str) -> int:
    name, count = str(name), len(table.names)
    found = [index for index, each in enumerate(table.names) if each == name]
    found = found or [index for index, each in enumerate(table.names) if each.casefold() == name.casefold()]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputFileError(f"{table.file}: several columns are called {name!r}; give {flag} a number")
    position = int(name) if name.isdecimal() else {"first": 1, "last": count}.get(name, 0)
    if not 1 <= position <= count:
        known = _titles(table, range(count))
        raise InputFileError(f"{table.file}: {flag} names {name!r}, but the columns are {known}")
    return position - 1


def _find_range(table: Table, name: str) -> range:
    ends = [name] if name in table.names else str(name).split(":", 1)
    first, last = (find(table, end, "--embedding-columns") for end in (ends[0], ends[-1]))
    if last < first:
        raise InputFileError(f"{table.file}: --embedding-columns {name!r} ends before it starts")
    return range(first, last + 1)


def _titles(table: Table, indices: Sequence[int]) -> str:
    titles = [table.title(index) for index in indices]
    return ", ".join(titles if len(titles) <= 8 else [*titles[:4], "...", *titles[-3:]])


def _kind(cells: Sequence[Any], layout: Layout) -> Kind:
    """One value makes a column of values, so that its bad cells are reported and not passed over."""
    kinds = set()
    for cell in cells:
        kinds.add(kind := kind_of(cell, layout))
        if kind in (Kind.VECTOR, Kind.FRACTION):
            break
    return min(kinds, key=_KINDS_BY_RANK.index)


def _value_columns(
    table: Table, sample: list[Sequence[Any]], kinds: dict[int, Kind], layout: Layout
) -> list[int]:
    free = {
        index: kind
        for index, kind in kinds.items()
        if not is_named(SUBJECT_NAME, table.names[index])
        and not (any(table.names) and kind is not Kind.VECTOR and _INDEX_NAME.fullmatch(table.names[index]))
    }
    vectors = [index for index, kind in free.items() if kind is Kind.VECTOR]
    named = [index for index in free if is_named(EMBEDDING_NAME, table.names[index])]
    choices = [[index] for index in named if index in vectors]
    choices = choices or [[index] for index in vectors] + _numbered_runs(table, free, kinds)
    if len(choices) > 1:
        raise InputFileError(
            f"{table.file}: the values could start at any of the columns "
            f"{_titles(table, [choice[0] for choice in choices])}; choose with --embedding-columns"
        )
    return choices[0] if choices else named if len(named) == 1 else _numeric_span(table, sample, free, layout)


def _numbered_runs(table: Table, free: dict[int, Kind], kinds: dict[int, Kind]) -> list[list[int]]:
    """Columns such as e1, e2, e3, in the order of their numbers."""
    stems = defaultdict(list)
    for index in free:
        if match := _NUMBERED.fullmatch(table.names[index]):
            stems[match[1].casefold()].append((int(match[2]), index))
    runs = []
    for members in map(sorted, stems.values()):
        if len(members) > 2 and any(free[index] in (Kind.WHOLE, Kind.FRACTION) for _, index in members):
            start, first = members[0]
            if table.names[first] == "1" and kinds.get(first - 1) is Kind.FRACTION:
                start = 0  # pandas counts from 0, so the column before has lost its heading.
            for expected, (received, index) in enumerate(members, start):
                if received != expected:
                    raise InputFileError(
                        f"{table.file}: a numbered column is missing or repeated at {table.title(index)}; "
                        "repair the header, or give --embedding-columns"
                    )
            runs.append([index for _, index in members])
    return runs


def _numeric_span(
    table: Table, sample: list[Sequence[Any]], free: dict[int, Kind], layout: Layout
) -> list[int]:
    """With no names to go by: the numbers, if those at either end cannot be labels or counters."""
    numeric = [index for index, kind in free.items() if kind in (Kind.WHOLE, Kind.FRACTION)]
    if len(numeric) < 2:
        raise InputFileError(
            f"{table.where(0)}: expected columns of numbers, or a list of numbers in one column; name them "
            "with --embedding-columns, or give --templates if the file holds templates made elsewhere"
        )
    if numeric[0] and re.search(r"\[[^\]]*$", str(sample[numeric[0] - 1][0])):
        raise InputFileError(
            f"{table.where(0, numeric[0] - 1)}: a list runs over several columns; "
            "put it in quotes or, if this is JSON, remove what comes before it"
        )
    if any(table.names):
        raise InputFileError(
            f"{table.file}: the header does not say which of the columns {_titles(table, numeric)} are "
            "values; give --embedding-columns FIRST:LAST"
        )

    def is_value(index: int) -> bool:
        cells = sample[index]
        if layout.templates == "bits":
            return all(number(str(cell)) in (0, 1) for cell in cells)
        return free[index] is Kind.FRACTION or (len(cells) == 1 and "." in str(cells[0]))

    labelled = layout.labels or layout.subjects_from or layout.subject_column or Kind.TEXT in free.values()
    whole_by_nature = labelled and not any(map(is_value, numeric))
    for edge in (numeric[0], numeric[-1]):
        if not is_value(edge) and not whole_by_nature:
            raise InputFileError(
                f"{table.file}: column {edge + 1} holds whole numbers, which could be labels or values; "
                f"give --subject-column {edge + 1} if they are labels, or else the values' columns, as in "
                f"--embedding-columns {numeric[0] + 1}:{numeric[-1] + 1}"
            )
    return [index for index in free if numeric[0] <= index <= numeric[-1]]


def named_subject_columns(table: Table, among: Sequence[int]) -> list[int]:
    named = [index for index in among if is_named(SUBJECT_NAME, table.names[index])]
    return [index for index in named if table.names[index].lower() in ("subject", "subjects")] or named


def _subject_column(
    table: Table, sample: list[Sequence[Any]], spare: dict[int, Kind], layout: Layout
) -> int | None:
    choices = named_subject_columns(table, list(spare))
    if len(choices) == 1:
        return choices[0]
    if not choices:
        choices = [index for index, kind in spare.items() if kind in (Kind.TEXT, Kind.WHOLE)]
        if any(table.names):
            choices = [
                i for i in choices if spare[i] is Kind.TEXT or not _INDEX_NAME.fullmatch(table.names[i])
            ]
        if len(choices) == 1 and spare[only := choices[0]] is Kind.TEXT:
            # Under an unfamiliar name, text that mostly repeats is more likely a model or a camera.
            distinct = len(set(map(str, sample[only])))
            if _INDEX_NAME.fullmatch(table.names[only]) or distinct > max(1, len(sample[only]) / 2):
                return only
    if choices and layout.labels_required:
        raise InputFileError(
            f"{table.file}: cannot tell whether the subject is in column {_titles(table, choices)}; "
            "give --subject-column, --labels or --subjects-from"
        )
    return None
