"""Gather the parts of an enrolment, a deletion or a calibration, and check them, before the writer sees any.

Taking in a small part costs no NumPy call, so that many small enrolments can be joined and then turned
into arrays once.
"""

import ctypes
import mmap
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from veildex import limits, names
from veildex.errors import FormatMismatchError, InvalidInputError, LimitError, TemplateSizeError
from veildex.templates import TemplateFormat
from veildex_server.engine import probes
from veildex_server.engine.values import (
    CalibrationOptions,
    EnrolOptions,
    Mode,
    Packed,
    RowBatch,
    WriteIdentity,
)
from veildex_server.kernels.jit import Codes, Ints, Words
from veildex_server.storage import details, disk
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.texts import Texts, zero_codes

UNSET = "\x01"  # in a column of details: the subject keeps what they have
_ALWAYS_DIGESTED = ("groups", "attributes", "suspended")  # Stored receipts depend on it.
_NO_DIGEST = xxhash.xxh3_64().digest()
_MEMORY_BYTES_MAX = 1 << 24
_SMALL_BYTES_MAX = 1 << 14
# glibc keeps the hundreds of megabytes that a bulk load has freed, unless asked.
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", int)


def _joined_ids(ids: Sequence[str], first_row: int) -> bytes:
    """`names.subject` for many at once, with a NUL after each."""
    data = names.normal("\0".join([*ids, ""])).encode()
    if len(ids) == 1:
        is_sound = 1 < len(data) <= limits.SUBJECT_BYTES_MAX + 1 and data.count(0) == 1
    else:
        sizes = np.diff(np.flatnonzero(np.frombuffer(data, np.uint8) == 0), prepend=-1) - 1
        is_sound = len(sizes) == len(ids) and bool(np.all((sizes > 0) & (sizes <= limits.SUBJECT_BYTES_MAX)))
    if not is_sound:
        for row, id in enumerate(ids, first_row):
            names.subject(id, row)
    return data


def _require_few_enough(rows: int) -> None:
    if rows > limits.STAGED_ROWS_MAX:
        raise LimitError(f"one call takes at most {limits.STAGED_ROWS_MAX:,} rows; split it")


class StagedSubjects:
    """The subjects of a deletion."""

    def __init__(self, gallery: str) -> None:
        self.gallery = gallery
        self.count = 0
        self._ids = bytearray()

    def add(self, ids: Sequence[str]) -> None:
        self._ids += _joined_ids(ids, self.count)
        self.count += len(ids)
        _require_few_enough(self.count)

    def ranked(self) -> Texts:
        return Texts.from_bytes(self._ids).canonical()


class _Spool:
    """Templates in whole words. Many wait in a file that has no name, so that no crash leaves it behind."""

    def __init__(self, folder: Path, format: TemplateFormat) -> None:
        self.format = format
        self.size_bytes = 0
        self.pieces: list[bytes] = []
        self._folder = folder
        self._file: IO[bytes] | None = None

    def add(self, bits: bytes) -> None:
        self.pieces.append(probes.words_of(bits, self.format).tobytes() if self.format.bits % 64 else bits)
        self.size_bytes += len(self.pieces[-1])

    @property
    def has_spilled(self) -> bool:
        return self._file is not None

    def spill(self) -> None:
        if self.size_bytes <= _MEMORY_BYTES_MAX:
            return
        with disk.clear_errors(self._folder):
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            disk.failpoint("staging.before_write")
            for piece in self.pieces:
                rest = memoryview(piece)
                while rest:
                    rest = rest[self._file.write(rest) :]
        self.pieces.clear()

    def words(self) -> Words:
        data: mmap.mmap | bytes = b"".join(self.pieces)
        if self._file:
            with disk.clear_errors(self._folder):
                data = mmap.mmap(self._file.fileno(), 0, prot=mmap.PROT_READ)
        return np.frombuffer(data, np.uint64).reshape(-1, -(-self.format.bits // 64))

    def close(self) -> None:
        if self._file:
            self._file.close()
            _trim_heap(0)


class _PartColumn(NamedTuple):
    """One detail of the rows of one part."""

    table: list[str]
    codes: Codes | None  # into the table, if that has several entries


class _PartDetails(NamedTuple):
    rows: int
    columns: dict[str, _PartColumn]  # those that any row sets

    def column(self, name: str) -> tuple[list[str], Codes]:
        table, codes = self.columns.get(name, ([UNSET], None))
        return table, zero_codes(self.rows) if codes is None else codes


def _attribute_texts(columns: Mapping[str, Sequence[str]], rows: int) -> list[str]:
    limits.within("the number of attributes", len(columns), 0, limits.SUBJECT_ATTRIBUTES_MAX)
    if any(len(values) != rows for values in columns.values()):
        raise InvalidInputError("each of attribute_columns must have a value for each row")
    name_bytes = len("".join(columns).encode())
    if (
        name_bytes + sum(4 * max(map(len, values)) for values in columns.values())
        > limits.ATTRIBUTE_BYTES_MAX
    ):
        for row in zip(*columns.values(), strict=True):  # Some row may be too large.
            names.attributes({name: value for name, value in zip(columns, row, strict=True) if value})
    return details.encode_attribute_columns(columns)


def _details_of(batch: RowBatch) -> _PartDetails:
    indexes, table, rows = batch.detail_indexes, batch.details, len(batch.subjects)
    if indexes and (len(indexes) != rows or max(indexes) >= len(table)):
        raise InvalidInputError("detail_indexes must have a place in details for each row")
    if len(table) > 1 and not indexes:
        raise InvalidInputError("several details need detail_indexes, to say which row has which")
    # Only `resume` lifts a suspension, and not an export that is enrolled again.
    texts = [details.encode(each._replace(suspended=each.suspended or None)) for each in table]
    codes = np.array(indexes, np.uint32) if len(table) > 1 else None
    columns = {
        name: _PartColumn([each.get(name, UNSET) for each in texts], codes)
        for name in set[str]().union(*texts)
    }
    if batch.attribute_columns:
        if "attributes" in columns:
            raise InvalidInputError("give attributes either in details or as attribute_columns")
        by_row = _attribute_texts(batch.attribute_columns, rows)
        columns["attributes"] = _PartColumn(by_row, np.arange(rows, dtype=np.uint32))
    return _PartDetails(rows, columns)


def _hash(text: str) -> int:
    return 0 if text == UNSET else xxhash.xxh3_64_intdigest(text.encode()) >> 1


def _column(parts: Sequence[_PartDetails], name: str) -> Texts:
    entries: list[str] = []
    all_codes: list[Codes] = []
    for table, codes in (part.column(name) for part in parts):
        all_codes.append(codes + np.uint32(len(entries)))
        entries += table
    return Texts.of(entries).recoded(np.concatenate(all_codes))


class StagedRows:
    """The rows of an enrolment. It holds no snapshot, so a slow client holds up no erasure."""

    def __init__(self, folder: Path, gallery: str, formats: Sequence[TemplateFormat], options: EnrolOptions):
        """`formats` are the gallery's live ones, of which the rows must have the last."""
        self.gallery, self.options, self.format = gallery, options, formats[-1]
        self.count = 0
        self.subject_ids: list[bytes] = []  # of each part, with a NUL after each id
        self._folder, self._formats = folder, formats
        self._templates = _Spool(folder, formats[-1])
        self._old_templates = _Spool(folder, formats[0])
        self._details: list[_PartDetails] = []
        self._from_enrolments: list[Ints] = []
        self._text_bytes = 0
        self._templates_digest = xxhash.xxh3_64()

    def close(self) -> None:
        self._templates.close()
        self._old_templates.close()

    def add(self, batch: RowBatch) -> None:
        bits, count = batch.templates.bits, len(batch.subjects)
        if batch.templates.format_id != self.format.id:
            which = "the new format" if len(self._formats) > 1 else "the format"
            raise FormatMismatchError(f"the templates do not have {which} of gallery {self.gallery!r}")
        if (templates := probes.count_in(bits, self.format)) != count:
            raise TemplateSizeError(
                f"received {count:,} subjects, but {templates:,} templates of {self.format.bits} bits"
            )
        if not count:
            return
        self._add_labels(batch)
        self._templates.add(bits)
        self._templates_digest.update(self._templates.pieces[-1])
        self._templates.spill()
        if len(self._formats) > 1 and self.options.mode != Mode.ADD:
            self._add_old_templates(batch)
        if len(batch.from_enrolments) != (count if self.options.from_templates else 0):
            raise InvalidInputError("from_enrolments goes with a renewal, and needs an id for every row")
        if batch.from_enrolments:
            self._from_enrolments.append(np.array(batch.from_enrolments, np.uint64).view(np.int64))

    def _add_labels(self, batch: RowBatch) -> None:
        self.subject_ids.append(_joined_ids(batch.subjects, self.count))
        self._details.append(_details_of(batch))
        self.count += len(batch.subjects)
        _require_few_enough(self.count)
        self._text_bytes += len(self.subject_ids[-1])
        for column in self._details[-1].columns.values():
            self._text_bytes += len("".join(column.table).encode())
        if self._text_bytes > limits.STAGED_TEXT_BYTES_MAX:
            raise LimitError(
                f"one enrolment takes at most {limits.STAGED_TEXT_BYTES_MAX >> 30} GiB of ids and "
                "attributes; split it"
            )

    def _add_old_templates(self, batch: RowBatch) -> None:
        old = self._old_templates
        for packed in batch.old_templates:
            if packed.format_id == old.format.id:
                if probes.count_in(packed.bits, old.format) != len(batch.subjects):
                    raise InvalidInputError("each format needs as many templates as the other")
                old.add(packed.bits)
                old.spill()

    def digest(self) -> bytes:
        """Tells a repeat from another enrolment, however either was cut into parts."""
        subjects = xxhash.xxh3_64()
        for ids in self.subject_ids:
            subjects.update(ids)
        digests = [self._templates_digest.digest(), subjects.digest()]
        given = self._given_details()
        digests += [self._details_digest(name) if name in given else _NO_DIGEST for name in _ALWAYS_DIGESTED]
        return b"".join(digests + [self._details_digest(n) for n in given if n not in _ALWAYS_DIGESTED])

    def _given_details(self) -> list[str]:
        given = {name for part in self._details for name in part.columns}
        return [name for name in details.DETAIL_COLUMNS if name in given]

    def _details_digest(self, name: str) -> bytes:
        """Of each row that sets this detail: its number, and a hash of its value."""
        digest, first_row = xxhash.xxh3_64(), 0
        for part in self._details:
            if name in part.columns:
                table, codes = part.column(name)
                values = np.array(list(map(_hash, table)), np.int64)[codes]
                rows = np.flatnonzero(values)
                digest.update(np.stack((first_row + rows, values[rows]), axis=1).data)
            first_row += part.rows
        return digest.digest()

    @classmethod
    def joined(cls, enrolments: Sequence["StagedRows"]) -> "StagedRows":
        """The rows of small enrolments that have one gallery, format and set of options."""
        first = enrolments[0]
        whole = cls(first._folder, first.gallery, first._formats, first.options)
        for each in enrolments:
            whole.count += each.count
            whole.subject_ids += each.subject_ids
            whole._details += each._details
            whole._templates.pieces += each._templates.pieces
        return whole

    def can_join(self, other: "StagedRows | None") -> bool:
        return other is not None and (other.gallery, other.format.id, other.options) == (
            self.gallery,
            self.format.id,
            self.options,
        )

    @property
    def is_joinable(self) -> bool:
        """Whether this is a small enrolment that only adds, and so can share an append with others."""
        is_small = 0 < self._templates.size_bytes <= _SMALL_BYTES_MAX and not self._templates.has_spilled
        return is_small and self.options.mode == Mode.ADD and not self.options.dry_run

    def identified(self, request: WriteIdentity) -> WriteIdentity:
        """The request, with these rows as part of its content."""
        return WriteIdentity(request.id, request.content + self.digest(), request.check)

    def rows(self) -> StoredRows:
        """With ranked subjects, only the details that are given, and no ids but any `from_enrolments`."""
        subjects = Texts.from_bytes(b"".join(self.subject_ids)).canonical()
        columns = {name: _column(self._details, name) for name in self._given_details()}
        ids = (
            np.concatenate(self._from_enrolments) if self._from_enrolments else np.zeros(self.count, np.int64)
        )
        return StoredRows(self._templates.words(), None, ids, subjects, columns)

    def old_words(self) -> Words | None:
        """The same captures in the old format of a renewal, if every row came with one."""
        words = self._old_templates.words()
        return words if len(words) == self.count else None


class StagedRoster(StagedRows):
    """The rows of a roster, some of which may have no template."""

    NO_TEMPLATE = -1  # such a row's position

    def __init__(self, folder: Path, gallery: str, formats: Sequence[TemplateFormat]) -> None:
        super().__init__(folder, gallery, formats, EnrolOptions())
        self._without_templates: list[slice] = []

    def add_listed(self, batch: RowBatch) -> None:
        """Subjects who keep their templates."""
        if batch.subjects:
            self._without_templates.append(slice(self.count, self.count + len(batch.subjects)))
            self._add_labels(batch)

    def _has_template(self) -> NDArray[np.bool_]:
        has_template = np.ones(self.count, bool)
        for rows in self._without_templates:
            has_template[rows] = False
        return has_template

    def digest(self) -> bytes:
        return super().digest() + xxhash.xxh3_64_digest(self._has_template().data)

    def rows(self) -> StoredRows:
        has_template = self._has_template()
        positions = np.where(has_template, has_template.cumsum() - 1, self.NO_TEMPLATE)
        return replace(super().rows(), positions=positions)


class StagedStrangers:
    """The strangers of a calibration, and its mates if it has any."""

    def __init__(
        self, folder: Path, gallery: str, format: TemplateFormat, options: CalibrationOptions
    ) -> None:
        self.gallery, self.format, self.options = gallery, format, options
        self.count = 0
        self.mates = StagedRows(folder, gallery, [format], EnrolOptions())
        self._templates = _Spool(folder, format)
        self._digest = xxhash.xxh3_64()

    def close(self) -> None:
        self._templates.close()
        self.mates.close()

    def add(self, strangers: Packed) -> None:
        if strangers.format_id != self.format.id:
            raise FormatMismatchError(f"the probe does not have the format of gallery {self.gallery!r}")
        self.count += probes.count_in(strangers.bits, self.format)
        most = limits.KEPT_STRANGERS_MAX if self.options.keep_strangers else limits.CALIBRATION_PROBES_MAX
        limits.within("the number of strangers", self.count, 0, most)
        self._templates.add(strangers.bits)
        self._digest.update(self._templates.pieces[-1])
        self._templates.spill()

    def digest(self) -> bytes:
        return self._digest.digest()

    def words(self) -> Words | None:
        return self._templates.words() if self.count else None
