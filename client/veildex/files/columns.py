"""Decide what each column is for, or name the option that would. Every format comes through here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from veildex.errors import InputFileError
from veildex.files.cells import Kind, kind_of, number_in
from veildex.files.headings import ONLY_KEY, OUTER, is_called, is_detail, means, numbered_runs
from veildex.files.layout import Layout
from veildex.files.table import Table

_NUMERIC = (Kind.WHOLE, Kind.FRACTION)
_USUAL_WIDTHS = {16, 32, *range(64, 4097, 64)}
_DATE_OR_IMAGE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?|true|false|.*\.(jpe?g|png|bmp|webp)", re.I)


@dataclass(frozen=True)
class Roles:
    values: list[int]
    subject: int | None
    may_have_subject: bool  # If so, the file's name cannot stand in for the subject.
    groups: list[int]
    attributes: list[int]


@dataclass(frozen=True)
class _Column:
    index: int
    name: str
    cells: Sequence[Any]  # the first few
    kind: Kind

    @property
    def distinct(self) -> int:
        return len(set(map(str, self.cells)))


def assign_roles(table: Table, layout: Layout) -> Roles:
    groups = [find(table, name, "--group-column") for name in layout.group_columns]
    attributes = [find(table, name, "--attribute-column") for name in layout.attribute_columns]
    values = [index for name in layout.embedding_columns for index in _find_range(table, name)]
    subject = None
    if layout.subjects_from == "keys":
        subject = find(table, "key", "--subjects-from keys")
    elif layout.subject_column and not layout.labels:
        subject = find(table, layout.subject_column, "--subject-column")
    if subject in values or len(set(values)) < len(values):
        raise InputFileError(f"{table.file}: --embedding-columns includes the subject, or a column twice")

    # A column kept as an attribute may still be the one that is called the subject.
    taken = {subject, *groups, *values}
    taken.update(index for index in attributes if not _is_subject(table.names[index]))
    free = [
        _Column(index, table.names[index], cells, _column_kind(cells, layout))
        for index, cells in enumerate(table.sample())
        if index not in taken
    ]
    if not values and not layout.details_only:
        values = [column.index for column in _value_columns(table, free, layout)]
    if subject is not None or layout.labels or layout.subjects_from:
        return Roles(values, subject, False, groups, attributes)
    taken.update(values)
    possible = _possible_subjects([column for column in free if column.index not in taken], any(table.names))
    subject = _certain_subject(table, possible, layout)
    return Roles(values, subject, bool(possible), groups, attributes)


def find(table: Table, name: str, flag: str) -> int:
    name, count = str(name), len(table.names)
    found = [index for index, heading in enumerate(table.names) if heading == name]
    found = found or [index for index, heading in enumerate(table.names) if is_called(heading, name)]
    if len(found) > 1:
        raise InputFileError(f"{table.file}: {flag} could mean {table.titles(found)}; give a number")
    position = int(name) if name.isdecimal() else {"first": 1, "last": count}.get(name, 0)
    if not found and not 1 <= position <= count:
        known = table.titles(range(count))
        raise InputFileError(f"{table.file}: {flag} names {name!r}, but the columns are {known}")
    return found[0] if found else position - 1


def _find_range(table: Table, name: str) -> range:
    ends = [name] if name in table.names else str(name).split(":", 1)
    first, last = (find(table, end, "--embedding-columns") for end in (ends[0], ends[-1]))
    if last < first:
        raise InputFileError(f"{table.file}: --embedding-columns {name!r} ends before it starts")
    return range(first, last + 1)


def _column_kind(cells: Sequence[Any], layout: Layout) -> Kind:
    kind = Kind.EMPTY
    for cell in cells:
        if (kind := max(kind, kind_of(cell, layout.templates))) >= Kind.FRACTION:
            break
    return kind


def _value_columns(table: Table, free: list[_Column], layout: Layout) -> list[_Column]:
    others = [column for column in free if not means("subject", column.name)]
    named = [column for column in others if means("embedding", column.name)]
    choices = [[column] for column in named if column.kind is Kind.VECTOR]
    if not choices:
        lists = [column for column in others if column.kind is Kind.VECTOR]
        choices = [[column] for column in lists if not means("geometry", column.name)]
        choices += _numbered(table, others)
        bare = [column for column in others if not column.name and column.kind is Kind.FRACTION]
        if choices and len(bare) > 4:  # More than a box and a score, so the list may be the detail.
            choices.append(bare)
    if len(choices) > 1:
        raise InputFileError(
            f"{table.file}: the values could start at any of the columns "
            f"{table.titles(choice[0].index for choice in choices)}; choose with --embedding-columns"
        )
    values = choices[0] if choices else named if len(named) == 1 else _unnamed_numbers(table, others)
    if len(values) > 1 and (not values[0].name or values[0].name.isdecimal()):
        if len(others) == len(free):
            _refuse_labels_at_the_ends(table, values, layout, any(each.kind is Kind.TEXT for each in free))
        _refuse_scores_at_the_ends(table, values)
    return values


def _numbered(table: Table, columns: list[_Column]) -> list[list[_Column]]:
    """Each family of numeric columns such as e1, e2, e3, in the order of their numbers."""
    by_index, families = {column.index: column for column in columns}, []
    for run in numbered_runs({column.index: column.name for column in columns}):
        family = [by_index[index] for _, index in run]
        if not any(column.kind in _NUMERIC for column in family):
            continue
        start, before = run[0][0], by_index.get(family[0].index - 1)
        if family[0].name == "1" and before and before.kind is Kind.FRACTION:
            start = 0  # pandas counts from 0, so the column before has lost its heading.
        for expected, (received, index) in enumerate(run, start):
            if received != expected:
                raise InputFileError(
                    f"{table.file}: a numbered column is missing or repeated at {table.title(index)}; "
                    "repair the header, or give --embedding-columns"
                )
        # pandas numbers a column of names along with the values.
        names = [
            end.index for end in (family[0], family[-1]) if end.name.isdecimal() and end.kind is Kind.TEXT
        ]
        families.append([column for column in family if column.index not in names])
    return families


def _unnamed_numbers(table: Table, columns: list[_Column]) -> list[_Column]:
    columns = [column for column in columns if not column.name.startswith(OUTER)]
    for column in columns:
        if re.search(r"\[[^\]]*$", str(column.cells[0])):
            raise InputFileError(
                f"{table.where(0, column.index)}: a list runs over several columns; "
                "put it in quotes or, if this is JSON, remove what comes before it"
            )
    numeric = [position for position, column in enumerate(columns) if column.kind in _NUMERIC]
    if len(numeric) < 2:
        raise InputFileError(
            f"{table.where(0)}: expected columns of numbers, or a list of numbers in one column; name them "
            "with --embedding-columns, or give --templates if the file holds templates made elsewhere"
        )
    span = columns[numeric[0] : numeric[-1] + 1]  # A bad column among the numbers is kept, and reported.
    if any(column.name for column in span):
        raise InputFileError(
            f"{table.file}: the header does not say which of the columns "
            f"{table.titles(column.index for column in span)} are values; give --embedding-columns FIRST:LAST"
        )
    return span


def _refuse_labels_at_the_ends(table: Table, values: list[_Column], layout: Layout, has_text: bool) -> None:
    """Where no heading tells them apart, whole numbers at either end could be labels or a counter."""

    def holds_values(column: _Column) -> bool:
        if layout.templates == "bits":
            return all(number_in(str(cell)) in (0, 1) for cell in column.cells)
        return column.kind is Kind.FRACTION or (len(column.cells) == 1 and "." in str(column.cells[0]))

    labelled = has_text or layout.labels or layout.subjects_from or layout.subject_column
    if (labelled or values[0].name) and not any(map(holds_values, values)):
        return  # Quantised embeddings and packed templates are whole numbers throughout.
    for end in (values[0], values[-1]):
        if end.kind in _NUMERIC and not holds_values(end):
            first, last, label = (each.name or each.index + 1 for each in (values[0], values[-1], end))
            raise InputFileError(
                f"{table.file}: column {table.title(end.index)} holds whole numbers, which could be labels "
                f"or values; give --subject-column {label} if they are labels, or else the values' columns, "
                f"as in --embedding-columns {first}:{last}"
            )


def _refuse_scores_at_the_ends(table: Table, values: list[_Column]) -> None:
    """Just past a usual width, an end column may be a score or a time: never negative, on its own scale."""
    extra = len(values) % 16
    if extra not in (1, 2) or len(values) - extra not in _USUAL_WIDTHS:
        return
    sample = np.array([[number_in(str(cell)) for cell in column.cells] for column in values], float)
    sample[~np.isfinite(sample)] = np.nan  # A bad cell fails each comparison, and is reported later.
    sizes, spreads = abs(sample).mean(axis=1), sample.std(axis=1)
    for end in (*range(extra), *range(-extra, 0)):
        is_larger = sizes[end] > 1.5 * sizes[extra:-extra].max()
        is_steadier = sample.shape[1] >= 8 and spreads[end] < spreads[extra:-extra].min() / 2
        if sample[end].min() >= 0 and (is_larger or is_steadier):
            raise InputFileError(
                f"{table.file}: column {table.title(values[end].index)} is on another scale than the rest of "
                f"the {len(values)} numbers, so it may be a score; give --embedding-columns FIRST:LAST"
            )


def _is_subject(heading: str) -> bool:
    return is_called(heading, "subject") or is_called(heading, "subjects")


def _names_an_id(column: _Column) -> bool:
    return means("subject", column.name) and not is_detail(column.name)


def _possible_subjects(columns: list[_Column], has_header: bool) -> list[_Column]:
    """The columns that could hold a person's id. Any might, unless something shows that it does not."""
    if called_subject := [column for column in columns if _is_subject(column.name)]:
        return called_subject

    def could_be_id(column: _Column) -> bool:
        row_numbers = has_header and column.kind is Kind.WHOLE and means("index", column.name)
        if column.name == "y" and not any(other.name == "x" for other in columns):
            return column.kind is not Kind.FRACTION  # scikit-learn's labels, and no coordinate
        if column.kind not in (Kind.TEXT, Kind.WHOLE) or row_numbers or is_detail(column.name):
            return False
        return not all(_DATE_OR_IMAGE.fullmatch(str(cell)) for cell in column.cells)

    named = [column for column in columns if _names_an_id(column)]
    unfamiliar = [column for column in columns if not _names_an_id(column) and could_be_id(column)]
    if len(named) == 1 and not means("row id", named[0].name):
        unfamiliar = [column for column in unfamiliar if not _describes_the_file(column, named[0])]
    if named or unfamiliar:
        return sorted(named + unfamiliar, key=lambda column: column.index)
    # With nothing better, photographs' names will do.
    texts = [column for column in columns if column.kind is Kind.TEXT and column.distinct > 1]
    return [column for column in texts if means("file", column.name) or means("index", column.name)]


def _describes_the_file(column: _Column, people: _Column) -> bool:
    """One value for everybody is nobody's id, unless its heading claims to be one."""
    if column.distinct > 1 or re.search(r"(?i)class|id$|name$", column.name):
        return False
    return people.distinct > 1 or column.name.startswith(OUTER)


def _certain_subject(table: Table, possible: list[_Column], layout: Layout) -> int | None:
    if len(possible) == 1:
        [only] = possible
        # Under an unfamiliar heading, text that mostly repeats is more likely a place or a class.
        mostly_differs = only.distinct > max(0 if only.name == ONLY_KEY else 1, len(only.cells) / 2)
        is_unnamed = means("index", only.name) or only.name.isdecimal()
        if _names_an_id(only) or (only.kind is Kind.TEXT and (is_unnamed or mostly_differs)):
            return only.index
    has_subjects = not layout.probes and any(map(_names_an_id, possible))
    if possible and (layout.labels_required or has_subjects):
        raise InputFileError(
            f"{table.file}: cannot tell whether the subject is in column "
            f"{table.titles(column.index for column in possible)}; give --subject-column with the one that "
            "holds each person's own id, or else --labels or --subjects-from"
        )
    return None
