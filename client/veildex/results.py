"""What calls return. Distances and counts of work are None for a token whose role does not get them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from veildex.moments import Expiry
from veildex.templates import TemplateFormat, Templates


class Candidate(NamedTuple):
    """A subject, by their template nearest to the probe."""

    subject: str
    enrolment: int
    distance: int | None
    attributes: Mapping[str, str]


@dataclass(slots=True)
class SearchResult:
    """Subjects by distance, then by id."""

    candidates: list[Candidate]
    compared: int | None  # templates compared in full
    penetration: float | None  # `compared` over the templates in the gallery
    bits_read: float | None  # over the template bits in the gallery
    strategy: str


@dataclass(slots=True)
class Identification(SearchResult):
    """A decision: every candidate is within the threshold. True in an `if` only on a match."""

    ambiguous: bool  # several subjects matched
    truncated: bool  # more than k did

    @property
    def match(self) -> Candidate | None:
        """The nearest candidate, or None for a stranger."""
        return self.candidates[0] if self.candidates else None

    def __bool__(self) -> bool:
        return bool(self.candidates)


@dataclass(frozen=True)
class Verification:
    """True in an `if` only on a match."""

    match: Candidate | None
    distance: int | None  # to the subject's nearest template, match or not
    suspended: bool

    def __bool__(self) -> bool:
        return self.match is not None


@dataclass(frozen=True)
class Admission:
    """What `enrol_if_new` did. True in an `if` only if it enrolled."""

    subject: str
    enrolments: list[int]
    candidates: list[Candidate]  # who prevented it
    subject_exists: bool  # The id was taken, which prevents it too.

    @property
    def enrolled(self) -> bool:
        return bool(self.enrolments)

    def __bool__(self) -> bool:
        return self.enrolled


@dataclass(frozen=True)
class GalleryInfo:
    name: str
    subjects: int
    templates: int
    threshold: int | None  # of the newest format, at the present size
    formats: list[TemplateFormat]  # one, or during a renewal the old and then the new
    thresholds: list[int | None]  # for each format
    pending_renewal: int  # subjects who still have a template of the old format
    fpir: float | None  # that the gallery was calibrated to, under its present key
    pattern_bits: int
    tree: bool
    disk_bytes: int
    damage: str  # If not empty, the gallery can only be dropped.
    templates_by_format: list[int]
    calibration_due: str  # If not empty, why the gallery should be calibrated again.
    kept_strangers: int
    renewals_from_templates: int  # finished since the last from embeddings; their losses add up
    last_enrolment: int  # Whatever is enrolled later has a higher id.


@dataclass(frozen=True)
class Subject:
    id: str
    enrolments: list[int]
    groups: list[str]
    attributes: Mapping[str, str]
    suspended: bool
    expires_at: datetime | None = None
    aliases: list[str] = field(default_factory=list)  # the ids that were merged into this one
    distinct_from: list[str] = field(default_factory=list)  # the ids that are marked as other people


class AuditEvent(NamedTuple):
    """A call that concerned one person."""

    time: datetime
    method: str
    token: str
    peer: str
    enrolments: list[int]  # of theirs, past or present
    effects: list[str]  # on those: "deleted", "suspended", "resumed", "regrouped" or "succeeded"


@dataclass(frozen=True)
class SubjectRecord:
    """All that is held on one person, but for their templates."""

    subject: Subject
    enrolled_at: dict[int, datetime | None]  # by enrolment id; release 0.1.0 kept no time
    earlier_enrolments: list[int]  # that a replacement or a renewal has ended
    history: list[AuditEvent]
    history_removed_before: str  # If not empty, the day before which the retention has removed the log.
    members_away: list[str]  # The history lacks the calls that these members of a cluster served.


class LikelyRename(NamedTuple):
    """Somebody who leaves a roster, and somebody who joins it with their face."""

    leaver: str
    joiner: str


ROSTER_KINDS = ("added", "removed", "replaced", "updated", "missing")


@dataclass(frozen=True)
class RosterChanges:
    """How a gallery differed from a roster. True in an `if` only if a sync has anything to change.

    Each list has up to 512 KiB of ids, and `counts` has its whole length under its name.
    """

    added: list[str]
    removed: list[str]
    replaced: list[str]  # They have other templates.
    updated: list[str]  # Only their groups, attributes or expiry differ.
    missing: list[str]  # They are not enrolled, and the roster has no template of them.
    counts: dict[str, int]
    likely_renames: list[LikelyRename]
    max_removed: int

    def __bool__(self) -> bool:
        return any(count for kind, count in self.counts.items() if kind != "missing")


class Adjudication(NamedTuple):
    """What verdicts changed. One that held already is not counted."""

    merged: int
    marked: int
    applicants: list[str]  # the ids that are not enrolled


class SuspectedDuplicate(NamedTuple):
    subject_a: str
    subject_b: str
    distance: int


class LookAlike(NamedTuple):
    """A stranger who is nearer to a subject than chance explains."""

    row: int  # among the strangers, from 0
    subject: str
    distance: int


class Mates(NamedTuple):
    """How many captures of enrolled people were tried, and how many do not match their subject."""

    tried: int
    missed_before: int | None  # at the previous threshold, if there was one
    missed: int


@dataclass(frozen=True)
class ThresholdChange:
    """What a new fixed threshold does to a sample of the gallery's own people."""

    previous_threshold: int | None
    threshold: int
    sampled: int
    matching: int  # of the sampled subjects, those who match another subject, as a stranger would
    mates: Mates  # from the subjects who have several templates


@dataclass(frozen=True)
class Calibration:
    threshold: int
    probes: int
    false_matches: int  # the probes that match somebody at this threshold
    fpir_bound: float  # The rate is below this, with 95% confidence.
    extrapolated: bool  # The probes were too few to count the rate.
    duplicates: list[SuspectedDuplicate]
    previous_threshold: int | None
    mates: Mates  # those that were given, or else from the subjects who have several templates
    look_alikes: list[LookAlike]


@dataclass(frozen=True)
class RestoredGallery:
    """A gallery after a restore. All but the first three fields come from the audit log."""

    name: str
    subjects: int
    threshold: int | None
    # Repeated:
    dropped: bool = False
    deleted: list[str] = field(default_factory=list)
    suspended: list[str] = field(default_factory=list)
    resumed: list[str] = field(default_factory=list)
    # Undone, since the audit log does not hold what it would take to repeat them:
    changed: list[str] = field(default_factory=list)  # regrouped, merged, renamed, or given other templates
    renewed: bool = False  # The gallery is back under its old key.
    later_threshold: int | None = None


@dataclass(frozen=True)
class Restoration:
    made_at: datetime | None  # None for a backup of release 0.1.0
    galleries: list[RestoredGallery]
    missing: list[str]  # damaged galleries that the backup left out
    later_writes: int | None  # found in the audit log; None if no log was given
    revoked_tokens: list[str]  # These stay revoked, even if an older tokens.json is copied in.


@dataclass(frozen=True)
class Rows:
    """Templates with their subjects, as `enrol_batches` takes and `export` gives them.

    Each other field has a value for each row. Where it, or its value, is None the subject keeps their own.
    """

    subjects: Sequence[str]
    templates: Templates
    groups: Sequence[Sequence[str] | None] | None = None
    attributes: Sequence[Mapping[str, str] | None] | None = None
    suspended: Sequence[bool | None] | None = None
    enrolments: Sequence[int] | None = None  # set by `export`, and ignored by `enrol_batches`
    expires_at: Sequence[Expiry | None] | None = None
    distinct_from: Sequence[Sequence[str]] | None = None  # set by `export`, on one of two marked subjects


@dataclass(frozen=True)
class Listed:
    """The rows of a roster that have no templates. Their subjects keep those that they have."""

    subjects: Sequence[str]
    groups: Sequence[Sequence[str] | None] | None = None
    attributes: Sequence[Mapping[str, str] | None] | None = None
    expires_at: Sequence[Expiry | None] | None = None


@dataclass(frozen=True)
class TokenInfo:
    name: str
    role: str
    galleries: list[str] | None  # None for all
    probes_per_s: int  # 0 for no limit
    created: str  # as in RFC 3339
    groups: list[str] | None = None  # None for everybody
    expires_at: datetime | None = None


@dataclass(frozen=True)
class Member:
    """One server of a cluster."""

    name: str
    role: str  # "leader", "follower" or "away"
    address: str  # if it is running
    reason: str  # why it is away: "not running", "joining" or "catching up"
    unerased_since: datetime | None  # if it has missed an erasure: when the oldest of that was deleted
