"""Rows: templates with their enrolment ids, subjects and the subjects' details, as columns.

Every row carries its subject's details, and all live rows of a subject agree on them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veildex import results
from veildex.templates import TemplateFormat, Templates
from veildex_server.kernels.jit import Bytes, Ints, Words
from veildex_server.storage import details
from veildex_server.storage.damage import require
from veildex_server.storage.texts import Texts

COLUMNS = ("subjects", *details.DETAIL_COLUMNS)


def to_words(packed: Bytes) -> Words:
    """Pad templates' bytes to the whole words that the kernels read."""
    if packed.shape[1] % 8 == 0:
        words = np.ascontiguousarray(packed).view(np.uint64)
        return words if words.flags.aligned else words.copy()
    words = np.zeros((len(packed), -(-packed.shape[1] // 8)), np.uint64)
    words.view(np.uint8)[:, : packed.shape[1]] = packed
    return words


@dataclass(frozen=True, slots=True)
class StoredRows:
    source: Words  # The templates may fill gigabytes, so `take` only notes which of them are meant:
    positions: Ints | None  # of each row in `source`, or None for all in order
    enrolments: Ints
    subjects: Texts
    groups: Texts  # This and the rest are as `storage.details` encodes them.
    attributes: Texts
    suspended: Texts

    def __len__(self) -> int:
        return len(self.enrolments)

    def words(self, rows: NDArray[Any] | None = None) -> Words:
        """The templates of the given rows, or of all."""
        positions = self.positions if rows is None else self._in_source(rows)
        return self.source if positions is None else self.source.take(positions, axis=0)

    def _in_source(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows if self.positions is None else self.positions[rows]

    def details_of(self, row: int) -> details.Details:
        return details.decode(self.groups[row], self.attributes[row], self.suspended[row])

    def assigned(self, subject: str, new: details.Details) -> "StoredRows":
        """The same templates and enrolment ids, all of one subject, with those details that are given."""
        texts = {"subjects": subject, **details.encode(new)}
        return self.with_columns(
            {name: Texts.of([text]).take(self.enrolments) for name, text in texts.items()}
        )

    def with_columns(self, columns: Mapping[str, Texts]) -> "StoredRows":
        merged = (columns[name] if name in columns else getattr(self, name) for name in COLUMNS)
        return StoredRows(self.source, self.positions, self.enrolments, *merged)

    def unpacked(self, format: TemplateFormat) -> results.Rows:
        """Detached rows as the client's type. A column that is blank throughout is None."""

        def values(column: Texts, decode: Callable[[str], Any]) -> list[Any] | None:
            if column.is_blank:
                return None
            table = [decode(column.entry(code)) for code in range(column.entries)]
            return [table[code] for code in column.codes.tolist()]

        return results.Rows(
            self.subjects.tolist(),
            Templates(self.source.view(np.uint8)[:, : format.row_bytes], format),
            values(self.groups, details.decode_groups),
            values(self.attributes, details.decode_attributes),
            values(self.suspended, bool),
            self.enrolments.tolist(),
        )

    def _columns(self, change: Callable[[Texts], Texts]) -> list[Texts]:
        return [change(getattr(self, name)) for name in COLUMNS]

    def take(self, rows: NDArray[Any]) -> "StoredRows":
        columns = self._columns(lambda column: column.take(rows))
        return StoredRows(self.source, self._in_source(rows), self.enrolments[rows], *columns)

    def detached(self) -> "StoredRows":
        """Holding nothing of any other row."""
        return StoredRows(self.words(), None, self.enrolments, *self._columns(Texts.pruned))

    @classmethod
    def concatenate(cls, parts: Sequence["StoredRows"]) -> Self:
        columns = (Texts.concatenate([getattr(part, name) for part in parts]) for name in COLUMNS)
        words = np.concatenate([part.words() for part in parts])
        return cls(words, None, np.concatenate([part.enrolments for part in parts]), *columns)

    def sections(self) -> dict[str, NDArray[Any]]:
        """The arrays to store, of detached rows."""
        arrays: dict[str, NDArray[Any]] = {"templates": self.source, "enrolments": self.enrolments}
        for name in COLUMNS:
            column = getattr(self, name)
            if len(column.data) > 1:  # A blank column is left out, and the codes of a constant one.
                arrays |= {f"{name}.offsets": column.offsets, f"{name}.data": column.data}
            if column.entries > 1:
                arrays[f"{name}.codes"] = column.codes
        return arrays

    @classmethod
    def from_sections(cls, arrays: Mapping[str, NDArray[Any]], bits: int, *, ranked: bool = False) -> Self:
        """Checks all that the kernels take on trust. Call it under `damage.naming`."""
        count, columns = len(arrays["enrolments"]), []
        require(count)
        for name in COLUMNS:
            column = Texts.blank(count)
            if f"{name}.data" in arrays:
                offsets = arrays[f"{name}.offsets"]
                codes = arrays[f"{name}.codes"] if len(offsets) > 2 else column.codes
                column = Texts(codes, offsets, arrays[f"{name}.data"], ranked)
                require(len(column) == count and column.is_well_formed())
            columns.append(column)
        return cls(arrays["templates"].reshape(count, -(-bits // 64)), None, arrays["enrolments"], *columns)
