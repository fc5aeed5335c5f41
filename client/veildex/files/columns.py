"""Decide what each column is for, or name the option that would. Every format comes through here."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from veildex.errors import InputFileError
from veildex.files.cells import NUMERIC, Kind, kind_of, number_in
from veildex.files.headings import ONLY_KEY, OUTER, is_called, is_detail, means
from veildex.files.layout import Layout
from veildex.files.table import Table

_USUAL_WIDTHS = {16, 32, *range(64, 4097, 64)}
_DATE_OR_IMAGE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:.*)?|true|false|.*\.(jpe?g|png|bmp|webp)", re.I)


class Roles(NamedTuple):
    values: list[int]
    subject: int | None
    may_have_subject: bool  # If so, the file's name cannot stand in for the subject.
    groups: list[int]
    attributes: list[int]
    expiry: int | None


class _Column(NamedTuple):
    position: int
    name: str
    cells: Sequence[Any]  # the first few
    kind: Kind


def find_details(table: Table, layout: Layout) -> tuple[list[int], list[int], int | None]:
    """The columns of groups, of attributes and of the expiry."""
    groups = table.find_all(layout.group_columns, "--group-column")
    attributes = table.find_all(layout.attribute_columns, "--attribute-column")
    expiries = table.find_all([layout.expires_column] if layout.expires_column else [], "--expires-column")
    return groups, attributes, expiries[0] if expiries else None


def assign_roles(table: Table, layout: Layout) -> Roles:
    groups, attributes, expiry = find_details(table, layout)
    values = [index for name in layout.embedding_columns for index in table.find_range(name)]
    subject = table.find("key", "--subjects-from keys") if layout.subjects_from == "keys" else None
    if layout.subject_column and not layout.labels:
        subject = table.find(layout.subject_column, "--subject-column")
    if subject in values or len(set(values)) < len(values):
        raise InputFileError(f"{table.file}: --embedding-columns includes the subject, or a column twice")

    # A column kept as an attribute may still be the one that is called the subject.
    taken = {subject, expiry, *groups, *values}
    taken |= {each for each in attributes if not _is_subject(table.names[each])}
    free = {
        index: _Column(index, table.names[index], cells, _kind(cells, layout))
        for index, cells in enumerate(table.sample())
        if index not in taken
    }
    if not values and not layout.details_only:
        values = [free.pop(each.position).position for each in _values(table, list(free.values()), layout)]
    if subject is not None or layout.labels or layout.subjects_from:
        return Roles(values, subject, False, groups, attributes, expiry)
    possible = _possible_subjects(list(free.values()), has_header=any(table.names))
    return Roles(
        values, _certain_subject(table, possible, layout), bool(possible), groups, attributes, expiry
    )


def _kind(cells: Sequence[Any], layout: Layout) -> Kind:
    first = kind_of(cells[0], layout.templates)
    return first if first >= Kind.FRACTION else max(kind_of(cell, layout.templates) for cell in cells)


def _values(table: Table, free: list[_Column], layout: Layout) -> list[_Column]:
    """A column of lists, numbered columns, or the numbers that have no heading."""
    others = [each for each in free if not (means("subject", each.name) or means("geometry", each.name))]
    named = [[column] for column in others if means("embedding", column.name)]
    choices = [choice for choice in named if choice[0].kind is Kind.VECTOR]
    if not choices:
        lists = [[column] for column in others if column.kind is Kind.VECTOR]
        choices = lists + _numbered(table, others)
        bare = [column for column in others if not column.name and column.kind in NUMERIC]
        fractions = sum(column.kind is Kind.FRACTION for column in bare)
        # Beside a list, a few may be a box and a score. A bad column among them is kept, and reported.
        if fractions > (4 if lists else 0 if choices else 1) or (len(bare) > 1 and not choices):
            span = range(bare[0].position, bare[-1].position + 1)
            choices.append([column for column in others if column.position in span])
    if len(choices := choices or named) != 1:
        starts = [choice[0].position for choice in choices] or range(len(table.names))
        raise InputFileError(
            f"{table.where(0)}: cannot tell where the values start among the columns {table.titles(starts)}; "
            "give --embedding-columns FIRST:LAST, or --templates if the file holds templates made elsewhere"
        )
    [values] = choices
    if len(values) > 1 and (not values[0].name or values[0].name.isdecimal()):
        _refuse_doubtful_ends(table, values, free, layout)
    return values


def _numbered(table: Table, columns: list[_Column]) -> list[list[_Column]]:
    """Each family of numeric columns such as e1, e2, e3, in the order of their numbers."""
    families = defaultdict[str, list[tuple[int, _Column]]](list)
    for column in columns:
        if match := re.fullmatch(r"(.*?)(\d+)\W?", column.name):
            families[match[1].casefold()].append((int(match[2]), column))
    runs = [sorted(run) for run in families.values() if any(column.kind in NUMERIC for _, column in run)]
    runs, kinds = [run for run in runs if len(run) > 2], {column.position: column.kind for column in columns}
    for run in runs:
        start, first = run[0]
        if first.name == "1" and kinds.get(first.position - 1) is Kind.FRACTION:
            start = 0  # pandas counts from 0, so the column before has lost its heading.
        for expected, (received, column) in enumerate(run, start):
            if received != expected:
                raise InputFileError(
                    f"{table.file}: a numbered column is missing or repeated at {column.name!r}; "
                    "repair the header, or give --embedding-columns"
                )
        for end in (0, -1):  # pandas numbers a column of names along with the values.
            if run[end][1].name.isdecimal() and run[end][1].kind is Kind.TEXT:
                del run[end]
    return [[column for _, column in run] for run in runs]


def _refuse_doubtful_ends(table: Table, values: list[_Column], free: list[_Column], layout: Layout) -> None:
    """Where no heading tells them apart, a number at either end may be a label, a counter or a score."""

    def holds_values(column: _Column) -> bool:
        if layout.templates == "bits":
            return all(number_in(str(cell)) in (0, 1) for cell in column.cells)
        return column.kind is not Kind.WHOLE or (len(column.cells) == 1 and "." in str(column.cells[0]))

    if any(re.search(r"\[[^\]]*$", str(column.cells[0])) for column in free):
        raise InputFileError(f"{table.where(0)}: a list runs over several columns; put it in quotes")
    ends = [end for end in (values[0], values[-1]) if not holds_values(end)]
    is_labelled = layout.labels or layout.subjects_from or layout.subject_column or values[0].name
    if (is_labelled or any(each.kind is Kind.TEXT for each in free)) and not any(map(holds_values, values)):
        ends = []  # Quantised embeddings and packed templates are whole numbers throughout.
    ends = [] if any(means("subject", column.name) for column in free) else ends
    if ends := ends + _scores(values):
        first, last, odd = (each.name or each.position + 1 for each in (values[0], values[-1], ends[0]))
        raise InputFileError(
            f"{table.file}: column {table.title(ends[0].position)} could hold values, labels or scores; give "
            f"--subject-column {odd} for labels, or else the values, as in --embedding-columns {first}:{last}"
        )


def _scores(values: list[_Column]) -> list[_Column]:
    """Just past a usual width, the end columns that are never negative, and oddly large or steady."""
    if (extra := len(values) % 16) not in (1, 2) or len(values) - extra not in _USUAL_WIDTHS:
        return []
    sample = np.array([[number_in(str(cell)) for cell in column.cells] for column in values], float)
    sample[~np.isfinite(sample)] = np.nan  # A bad cell fails each comparison, and is reported later.
    sizes, spreads = abs(sample).mean(axis=1), sample.std(axis=1)
    is_larger = sizes > 1.5 * sizes[extra:-extra].max()
    is_steadier = (spreads < spreads[extra:-extra].min() / 2) & (sample.shape[1] >= 8)
    is_score = (is_larger | is_steadier) & (sample.min(axis=1) >= 0)
    return [values[end] for end in (*range(extra), *range(-extra, 0)) if is_score[end]]


def _is_subject(heading: str) -> bool:
    return is_called(heading, "subject") or is_called(heading, "subjects")


def _names_an_id(column: _Column) -> bool:
    return means("subject", column.name) and not is_detail(column.name)


def _distinct(column: _Column) -> int:
    return len(set(map(str, column.cells)))


def _possible_subjects(columns: list[_Column], *, has_header: bool) -> list[_Column]:
    """The columns that could hold a person's id. Any might, unless something shows that it does not."""
    named = [column for column in columns if _names_an_id(column)]
    # An `id` may number the rows or the photographs, not the people.
    people = named[0] if len(named) == 1 and not means("row id", named[0].name) else None

    def could_be_id(column: _Column) -> bool:
        if column.name == "y" and not any(other.name == "x" for other in columns):
            return column.kind is not Kind.FRACTION  # scikit-learn's labels, and no coordinate
        is_row_number = has_header and column.kind is Kind.WHOLE and means("index", column.name)
        if column.kind not in (Kind.TEXT, Kind.WHOLE) or is_row_number or is_detail(column.name):
            return False
        is_constant = _distinct(column) == 1 and not re.search(r"(?i)class|id$|name$", column.name)
        if is_constant and people and (_distinct(people) > 1 or column.name.startswith(OUTER)):
            return False  # One value for everybody describes the file.
        filled = [cell for cell in column.cells if cell not in ("", None)] or column.cells
        return not all(_DATE_OR_IMAGE.fullmatch(str(cell)) for cell in filled)

    texts = [column for column in columns if column.kind is Kind.TEXT and _distinct(column) > 1]
    return (
        [column for column in columns if _is_subject(column.name)]
        or [column for column in columns if _names_an_id(column) or could_be_id(column)]
        or [column for column in texts if means("file", column.name) or means("index", column.name)]
    )


def _certain_subject(table: Table, possible: list[_Column], layout: Layout) -> int | None:
    if layout.details_only and len(table.names) == 1:
        return 0
    if len(possible) == 1:
        [only] = possible
        # Under an unfamiliar heading, text that mostly repeats is more likely a place or a class.
        mostly_differs = _distinct(only) > max(0 if only.name == ONLY_KEY else 1, len(only.cells) / 2)
        is_unnamed = means("index", only.name) or only.name.isdecimal()
        if _names_an_id(only) or (only.kind is Kind.TEXT and (is_unnamed or mostly_differs)):
            return only.position
    if possible and (layout.labels_required or (any(map(_names_an_id, possible)) and not layout.probes)):
        raise InputFileError(
            f"{table.file}: cannot tell whether the subject is in column "
            f"{table.titles(column.position for column in possible)}; give --subject-column with the one "
            "that holds each person's own id, or else --labels or --subjects-from"
        )
    return None
