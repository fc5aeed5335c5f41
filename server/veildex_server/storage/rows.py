"""Rows: templates with their enrolment ids, subjects and the subjects' details, as columns.

Every row carries its subject's details, and all live rows of a subject agree on them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veildex import moments, results
from veildex.templates import TemplateFormat, Templates
from veildex_server.kernels.jit import Bytes, Ints, Words
from veildex_server.storage import details
from veildex_server.storage.damage import require
from veildex_server.storage.texts import Texts, zero_codes

ENROLLED_AT = "enrolled_at"  # in Unix seconds. Unlike a detail, it is the row's own.
COLUMNS = (*details.DETAIL_COLUMNS, ENROLLED_AT)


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
    columns: Mapping[str, Texts]  # Those of `COLUMNS` that are left out are blank, and cost nothing.

    def __len__(self) -> int:
        return len(self.enrolments)

    def column(self, name: str) -> Texts:
        return self.columns[name] if name in self.columns else Texts.blank(len(self))

    def words(self, rows: NDArray[Any] | None = None) -> Words:
        """The templates of the given rows, or of all."""
        positions = self.positions if rows is None else self._in_source(rows)
        return self.source if positions is None else self.source.take(positions, axis=0)

    def _in_source(self, rows: NDArray[Any]) -> NDArray[Any]:
        return rows if self.positions is None else self.positions[rows]

    def details_of(self, row: int) -> details.Details:
        texts = {name: column[row] for name, column in self.columns.items()}
        return details.NO_DETAILS.updated(details.decode(texts))

    def with_subjects(self, subjects: Texts) -> "StoredRows":
        return StoredRows(self.source, self.positions, self.enrolments, subjects, self.columns)

    def with_columns(self, columns: Mapping[str, Texts]) -> "StoredRows":
        merged = {**self.columns, **columns}
        return StoredRows(self.source, self.positions, self.enrolments, self.subjects, merged)

    def unpacked(self, format: TemplateFormat) -> results.Rows:
        """Detached rows as the client's type. A column that is blank throughout is None."""

        def values(name: str, decode: Callable[[str], Any]) -> list[Any] | None:
            column = self.column(name)
            if column.is_blank:
                return None
            table = list(map(decode, column.table()))
            return [table[code] for code in column.codes.tolist()]

        return results.Rows(
            self.subjects.tolist(),
            Templates(self.source.view(np.uint8)[:, : format.row_bytes], format),
            groups=values("groups", details.decode_groups),
            attributes=values("attributes", details.decode_attributes),
            suspended=values("suspended", bool),
            enrolments=self.enrolments.tolist(),
            expires_at=values("expires_at", lambda text: moments.from_seconds(details.decode_time(text))),
            distinct_from=values("distinct_from", details.decode_ids),
        )

    def take(self, rows: NDArray[Any]) -> "StoredRows":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        subjects = self.subjects.take(rows)
        return StoredRows(self.source, self._in_source(rows), self.enrolments[rows], subjects, columns)

    def detached(self) -> "StoredRows":
        """Holding nothing of any other row."""
        columns = {name: column.pruned() for name, column in self.columns.items()}
        return StoredRows(self.words(), None, self.enrolments, self.subjects.pruned(), columns)

    @classmethod
    def concatenate(cls, parts: Sequence["StoredRows"]) -> Self:
        return cls(
            np.concatenate([part.words() for part in parts]),
            None,
            np.concatenate([part.enrolments for part in parts]),
            Texts.concatenate([part.subjects for part in parts]),
            {name: Texts.concatenate([part.column(name) for part in parts]) for name in columns_in(parts)},
        )

    def sections(self) -> dict[str, NDArray[Any]]:
        """The arrays to store, of detached rows."""
        arrays: dict[str, NDArray[Any]] = {"templates": self.source, "enrolments": self.enrolments}
        for name, column in (("subjects", self.subjects), *self.columns.items()):
            if not column.is_blank:
                arrays |= {f"{name}.offsets": column.offsets, f"{name}.data": column.data}
                if column.entries > 1:
                    arrays[f"{name}.codes"] = column.codes
        return arrays

    @classmethod
    def from_sections(cls, arrays: Mapping[str, NDArray[Any]], bits: int, *, ranked: bool = False) -> Self:
        """Checks all that the kernels take on trust. Call it under `damage.naming`."""
        count = len(arrays["enrolments"])
        require(count)

        def column(name: str) -> Texts:
            offsets = arrays[f"{name}.offsets"]
            codes = arrays[f"{name}.codes"] if len(offsets) > 2 else zero_codes(count)
            texts = Texts(codes, offsets, arrays[f"{name}.data"], ranked)
            require(len(texts) == count and texts.is_well_formed())
            return texts

        words = arrays["templates"].reshape(count, -(-bits // 64))
        columns = {name: column(name) for name in COLUMNS if f"{name}.data" in arrays}
        return cls(words, None, arrays["enrolments"], column("subjects"), columns)


def columns_in(parts: Sequence[StoredRows]) -> list[str]:
    """Those that any of the parts has."""
    names = {name for part in parts for name in part.columns}
    return [name for name in COLUMNS if name in names]
