"""Snapshots: all that is stored, at one moment. They never change, so reading one takes no lock."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from veildex.errors import DamageError, GalleryNotFoundError
from veildex.templates import TemplateFormat
from veildex_server.kernels.jit import Ints, Words
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.segment import Segment
from veildex_server.storage.strangers import Strangers
from veildex_server.storage.texts import Texts


class StoredCalibration(NamedTuple):
    fpir: float
    # The most templates at which the threshold holds, then at which one less does, and so on.
    capacities: Sequence[int]
    templates: int  # in the gallery when it was measured
    inherited: bool = False  # It was measured under an earlier key, so the rate may not hold.


@dataclass(frozen=True, eq=False)
class Collection:
    """A gallery's templates of one format."""

    format: TemplateFormat
    threshold: int | None  # as set or calibrated; see `Gallery.thresholds`
    calibration: StoredCalibration | None = None
    segments: tuple[Segment, ...] = ()
    strangers: Strangers | None = None  # that the calibration kept
    renewals_from_templates: int = 0
    retired_keys: tuple[str, ...] = ()  # the ids of the gallery's earlier keys

    @cached_property
    def live_count(self) -> int:
        return sum(segment.live_count for segment in self.segments)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """What searches have derived from this snapshot."""
        return {}

    def with_segments(self, gone: Sequence[Segment], new: Sequence[Segment]) -> "Collection":
        numbers = {segment.number for segment in gone}
        kept = [segment for segment in self.segments if segment.number not in numbers]
        return replace(self, segments=(*kept, *new))


def distinct_subjects(segments: Iterable[Segment]) -> Texts:
    """A ranked column whose entries are the subjects with a live row."""
    columns = [segment.rows.subjects.take(segment.live_rows()).pruned() for segment in segments]
    return Texts.concatenate(columns or [Texts.of([])]).canonical()


class Selection(NamedTuple):
    """Some live rows of one segment."""

    collection: int  # its index in the gallery
    segment: Segment
    positions: NDArray[Any]  # of the rows in the segment
    owners: NDArray[Any]  # for each row, which of the subjects that were asked for it belongs to

    @property
    def rows(self) -> StoredRows:
        return self.segment.rows.take(self.positions)

    @property
    def words(self) -> Words:
        return self.segment.rows.words(self.positions)

    @property
    def enrolments(self) -> Ints:
        return self.segment.rows.enrolments.take(self.positions)

    def where(self, chosen: NDArray[Any]) -> "Selection":
        return Selection(self.collection, self.segment, self.positions[chosen], self.owners[chosen])


@dataclass(frozen=True, eq=False)
class Gallery:
    name: str
    pattern_bits: int
    tree: bool
    collections: tuple[Collection, ...]  # one, or during a renewal the old and then the new
    subjects: int = 0
    damage: str = ""
    id: str = ""  # Random, so that it tells this gallery from others of its name. Format 1 had none.

    @property
    def in_renewal(self) -> bool:
        return len(self.collections) > 1

    @cached_property
    def templates(self) -> int:
        return sum(collection.live_count for collection in self.collections)

    @cached_property
    def template_bits(self) -> int:
        return sum(collection.live_count * collection.format.bits for collection in self.collections)

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """What searches have derived from this snapshot."""
        return {}

    @property
    def disk_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files())

    @cached_property
    def thresholds(self) -> list[int | None]:
        """For each collection, what `identify` uses: a calibrated threshold tightens with the size."""
        return [
            each.threshold
            if each.threshold is None or each.calibration is None
            else max(each.threshold - bisect_left(each.calibration.capacities, self.templates), 0)
            for each in self.collections
        ]

    def segments(self) -> Iterator[tuple[int, Segment]]:
        """Every segment, after its collection's index."""
        for index, collection in enumerate(self.collections):
            for segment in collection.segments:
                yield index, segment

    def files(self) -> Iterator[Segment | Strangers]:
        for collection in self.collections:
            yield from collection.segments
            if collection.strangers:
                yield collection.strangers

    def find(self, subjects: Texts) -> list[Selection]:
        """The live rows of the entries of a ranked column."""
        found = (Selection(index, segment, *segment.find(subjects)) for index, segment in self.segments())
        return [each for each in found if len(each.positions)]

    def mentioning(self, column: str, subjects: Texts) -> list[Selection]:
        """The live rows that have an entry of a ranked column among their aliases, or their marks."""
        having = ((index, each) for index, each in self.segments() if column in each.rows.columns)
        found = (Selection(index, each, *each.mentioning(column, subjects)) for index, each in having)
        return [each for each in found if len(each.positions)]

    @cached_property
    def next_expiry(self) -> float:
        """When the first of its subjects expires, which may have passed."""
        return min((segment.next_expiry for _, segment in self.segments()), default=math.inf)

    def without(self, dying: Iterable[Selection]) -> "Gallery":
        """With these rows dead. Each segment is named at most once, and `subjects` stays as it is."""
        gallery = self
        for rows in dying:
            if len(rows.positions):
                survivor = [rows.segment.killing(rows.positions)]
                collection = gallery.collections[rows.collection].with_segments(survivor, survivor)
                gallery = gallery.with_collection(rows.collection, collection)
        return gallery

    def with_collection(self, index: int, collection: Collection) -> "Gallery":
        collections = list(self.collections)
        collections[index] = collection
        return replace(self, collections=tuple(collections))


class Stamp(NamedTuple):
    """What a cluster's leader adds to each commit."""

    cluster: str  # its random id
    term: str  # a random id for one leader's time in office
    members: list[str]
    made_at: float


@dataclass(frozen=True, eq=False)
class State:
    galleries: Mapping[str, Gallery] = field(default_factory=dict)
    next_enrolment: int = 1
    unerased_since: float | None = None  # when the oldest row that is still on the disk was deleted
    tokens: bytes = b""  # A cluster commits them with the rest. A single server has only their file.

    def gallery(self, name: str, *, even_damaged: bool = False) -> Gallery:
        gallery = self.galleries.get(name)
        if gallery is None:
            raise GalleryNotFoundError(f"there is no gallery {name[:200]!r}; check the name, or create it")
        if gallery.damage and not even_damaged:
            raise DamageError(f"gallery {name!r} is damaged: {gallery.damage}; restore a backup, or drop it")
        return gallery

    def with_gallery(self, gallery: Gallery) -> "State":
        return replace(self, galleries={**self.galleries, gallery.name: gallery})
