"""What the engine's methods take and give, besides the client's own types in `veildex.results`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from veildex_server.index.searcher import Answer as Answer
from veildex_server.index.searcher import Hit as Hit
from veildex_server.kernels.jit import Ints as Ints
from veildex_server.storage.details import Details as Details

NO_IDS: Ints = np.empty(0, np.int64)
CallerCheck = Callable[[], None]  # raises if the caller has stopped waiting
Pair = tuple[str, str]  # of subject ids


class Packed(Protocol):
    """Templates as they arrive, not yet checked: end to end, with their hints if any."""

    @property
    def format_id(self) -> str: ...
    @property
    def bits(self) -> bytes: ...
    @property
    def hints(self) -> bytes: ...


class Mode(IntEnum):
    """What becomes of the templates that a subject already has."""

    ADD = 0
    REPLACE = 1
    RENEW = 2


class RowBatch(NamedTuple):
    """Some rows of an enrolment."""

    subjects: Sequence[str]
    templates: Packed
    details: Sequence[Details] = ()  # none, one for all rows, or the table that the indexes point into
    detail_indexes: Sequence[int] = ()
    old_templates: Sequence[Packed] = ()  # during a renewal, the same captures in the old format
    from_enrolments: Sequence[int] = ()  # for a renewal from templates, what each row was made from
    attribute_columns: Mapping[str, Sequence[str]] | None = None  # in place of the details' attributes


class EnrolOptions(NamedTuple):
    mode: Mode = Mode.ADD
    keep_groups: bool = False  # The groups given join the subject's own.
    force: bool = False  # Skip the checks against the gallery.
    dry_run: bool = False  # Only check.
    from_templates: bool = False  # A renewal's rows were made from the stored ones, and not from faces.


class SyncOptions(NamedTuple):
    max_removed: int | None = None
    force: bool = False
    dry_run: bool = False


class CalibrationOptions(NamedTuple):
    fpir: float
    keep_strangers: bool = False
    force: bool = False  # Apply a threshold that outliers decide.
    dry_run: bool = False  # Only measure.


class Query(NamedTuple):
    """All of a search but its probes. The probes of equal queries can be searched as one batch."""

    gallery: str
    decides: bool  # Find only subjects within the threshold.
    k: int | None = None
    threshold: int | None = None
    recall: float | None = None
    strategy: str = ""
    max_bins: int | None = None
    groups: tuple[str, ...] | None = None
    checks_spelling: bool = True  # of the groups


class Answers(NamedTuple):
    """An answer for each probe of a batch, and what they are to be read against."""

    answers: list[Answer]  # A decision lists one subject more than k, which shows that it was cut short.
    k: int
    gallery_templates: int
    gallery_bits: int


class Verdict(NamedTuple):
    nearest: Hit
    matched: bool
    suspended: bool


class Admission(NamedTuple):
    subject: str
    enrolments: list[int]
    candidates: list[Hit]
    subject_exists: bool


class WriteIdentity(NamedTuple):
    """What tells a client's write from any other, and whether that client still waits."""

    id: str  # may be empty
    content: bytes  # tells what it asks for from what any other write does
    check: CallerCheck


@dataclass(slots=True, eq=False)
class Effect:
    """What a write did, by enrolment id. The audit log keeps this, so that a restore can repeat it."""

    # What the caller is told.
    answer: Ints = field(default_factory=lambda: NO_IDS)
    is_counts: bool = False  # The answer is counts, and not enrolment ids.
    repeated: bool = False
    made_at: float | None = None  # in Unix seconds, rising in the order of the commits
    renewing: bool = False  # It swapped templates of the old format for the new.
    gallery_id: str = ""
    threshold: int | None = None  # that was set
    about: Ints | None = None  # all the enrolments of the subjects concerned, or those added
    deleted: Ints | None = None
    suspended: Ints | None = None
    resumed: Ints | None = None
    regrouped: Ints | None = None  # Their groups or their expiry changed.
    # Enrolments that went while their subject stayed, and for each the subject's enrolment that carries on.
    succeeded: Ints | None = None
    successors: Ints | None = None


class GalleryFigures(NamedTuple):
    name: str
    subjects: int
    templates: int
    disk_bytes: int
    damaged: bool
    in_renewal: bool
    renewal_pending_templates: int
    threshold: int | None
    calibration_due: bool


class Figures(NamedTuple):
    """How the data folder stands, for monitoring."""

    galleries: list[GalleryFigures]
    unerased_since: float | None
    writes_waiting: int
    writes_stopped: bool
