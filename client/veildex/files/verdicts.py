"""Read a reviewer's verdicts on pairs of subjects, from any table that the reader knows."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from veildex.errors import InputFileError
from veildex.files import cells
from veildex.files.exports import require_unrounded
from veildex.files.headings import is_called
from veildex.files.layout import FilePath, Layout
from veildex.files.reader import contents
from veildex.files.sources import opened
from veildex.files.table import Table

COLUMNS = ("subject_a", "subject_b", "verdict")
_GUARDED = re.compile(r"'(?=\s*[-=+@'])")  # the apostrophe that keeps a spreadsheet from seeing a formula


class Verdict(NamedTuple):
    subject_a: str
    subject_b: str
    verdict: str  # "same", "different" or nothing
    where: str
    from_dedupe: bool  # Both were enrolled when the file was written.


def _to_subject(cell: Any) -> str:
    text = cells.to_subject(cell)
    return text[1:] if _GUARDED.match(text) else text


def _to_verdict(cell: Any) -> str:
    if (word := cells.to_text(cell).strip().lower()) not in ("same", "different", ""):
        raise ValueError(f"expected same, different or nothing, received {cells.describe(cell)}")
    return word


def _verdicts(table: Table) -> Iterator[Verdict]:
    def has(name: str) -> bool:
        return any(is_called(heading, name) for heading in table.names)

    if not all(map(has, COLUMNS)):
        raise InputFileError(
            f"{table.file}: expected the columns {', '.join(COLUMNS)}, received "
            f"{table.titles(range(len(table.names)))}; a verdict is same, different or nothing"
        )
    firsts, seconds, verdicts = (
        table.convert(table.find(name, "a heading"), read)
        for name, read in zip(COLUMNS, (_to_subject, _to_subject, _to_verdict), strict=True)
    )
    require_unrounded(firsts, table.where)
    require_unrounded(seconds, table.where)
    from_dedupe = has("group")
    for row, pair in enumerate(zip(firsts, seconds, verdicts, strict=True)):
        yield Verdict(*pair, table.where(row), from_dedupe)


def read_verdicts(path: FilePath, *, encoding: str | None = None) -> list[Verdict]:
    layout = Layout(details_only=True, subject_column=COLUMNS[0], encoding=encoding)
    verdicts: list[Verdict] = []
    with opened(path, layout) as source:
        for table in contents(source, layout):
            if not isinstance(table, Table):
                raise InputFileError(f"{source.file}: expected verdicts, received a file of templates")
            verdicts += _verdicts(table)
    return verdicts
