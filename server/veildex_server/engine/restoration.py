"""Make a data folder from a backup, and repeat on it what has been deleted or suspended since."""

import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from veildex import results
from veildex.errors import FolderError
from veildex_server.engine import editing, expiry, subjects
from veildex_server.engine.values import Details
from veildex_server.storage import backup, disk
from veildex_server.storage.details import NEVER
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery, Selection
from veildex_server.storage.store import Store
from veildex_server.storage.texts import Texts, zero_codes

# The ids that were given after a backup are unknown, so a restored folder numbers its enrolments from the
# clock, which runs ahead of any rate of enrolment. They stay below 2**53, as JSON needs, until 2094.
_IDS_A_SECOND, _IDS_EPOCH = 1 << 22, datetime(2026, 1, 1, tzinfo=UTC).timestamp()
_IDS_SKIPPED_MIN = 1 << 32  # in case the clock is wrong


@dataclass
class LaterChanges:
    """What happened to one gallery after a backup. Enrolments are named by the ids that they had then."""

    dropped: bool = False
    renewed: bool = False
    threshold: int | None = None
    deleted: set[int] = field(default_factory=set)
    suspended: dict[int, bool] = field(default_factory=dict)  # the last word on each
    changed: set[int] = field(default_factory=set)  # in ways that cannot be repeated


def _selected(gallery: Gallery, enrolments: Collection[int]) -> list[Selection]:
    wanted, found = np.fromiter(enrolments, np.int64, len(enrolments)), []
    for index, segment in gallery.segments():
        rows = segment.live_among(np.flatnonzero(np.isin(segment.rows.enrolments, wanted)))
        found.append(Selection(index, segment, rows, zero_codes(len(rows))))
    return found


def _holders(gallery: Gallery, enrolments: Collection[int]) -> list[str]:
    found = _selected(gallery, enrolments)
    return sorted({subject for each in found for subject in each.rows.subjects.tolist()})


def _delete(draft: Draft, gallery: Gallery, enrolments: Collection[int]) -> list[str]:
    """Returns the subjects who have no template left."""
    holders = Texts.of(_holders(gallery, enrolments)).canonical()
    draft.mutate(gallery, kill=_selected(gallery, enrolments))
    gallery = draft.state.gallery(gallery.name)
    gone = holders.recoded(np.flatnonzero(~subjects.known_among(holders, gallery.find(holders)))).tolist()
    draft.put(replace(gallery, subjects=gallery.subjects - len(gone)))
    editing.forget(draft, gallery.name, editing.ranked(gone))
    return gone


def _repeat(draft: Draft, gallery: Gallery, later: LaterChanges) -> results.RestoredGallery:
    name = gallery.name
    if later.dropped:
        draft.drop(name)
        return results.RestoredGallery(name, 0, None, dropped=True)
    deleted = _delete(draft, gallery, later.deleted) if later.deleted else []
    gallery = draft.state.gallery(name)
    suspended = _holders(gallery, [id for id, is_suspended in later.suspended.items() if is_suspended])
    resumed = sorted(set(_holders(gallery, later.suspended)) - set(suspended))
    for is_suspended, concerned in ((True, suspended), (False, resumed)):
        for subject in concerned:
            subjects.update(draft, name, subject, Details(suspended=is_suspended))
    # An expiry that has passed may have been put off since, so whoever has changed is not erased for it.
    changed = _holders(gallery, later.changed)
    expired = set(expiry.expired_subjects(draft.state.gallery(name)).table())
    spared = expired.intersection(changed)
    for subject in spared:
        subjects.update(draft, name, subject, Details(suspended=True, expires_at=NEVER))
    subjects.delete(draft, name, editing.ranked(expired - spared), missing_ok=False)
    return results.RestoredGallery(
        name,
        draft.state.gallery(name).subjects,
        gallery.thresholds[-1],
        deleted=sorted({*deleted, *(expired - spared)}),
        suspended=sorted(spared.union(suspended)),
        resumed=sorted(set(resumed) - expired),
        changed=changed,
        renewed=later.renewed,
        later_threshold=later.threshold,
    )


class Restore:
    """A backup that has been verified, and is ready to fill a folder."""

    def __init__(self, path: Path) -> None:
        self._backup = backup.read(path)
        self.made_at, self.missing = self._backup.made_at, self._backup.missing
        self.gallery_ids = {name: gallery.id for name, gallery in self._backup.state.galleries.items()}

    def fill(
        self, folder: Path, later: Mapping[str, LaterChanges], before_commit: Callable[[], None]
    ) -> list[results.RestoredGallery]:
        """Fill an unused data folder, whole or not at all. What `later` deletes is then owed an erasure."""
        state = self._backup.state
        by_clock = int((time.time() - _IDS_EPOCH) * _IDS_A_SECOND)
        state = replace(state, next_enrolment=max(state.next_enrolment + _IDS_SKIPPED_MIN, by_clock))
        with closing(Store(folder)) as store, disk.clear_errors(folder):
            if store.state.galleries or store.state.next_enrolment > 1 or store.stamp:
                raise FolderError(f"{folder} has been used as a data folder; restore into a new one")
            draft = store.draft(state)
            try:
                backup.fill(draft, self._backup)
                restored = [
                    _repeat(draft, draft.state.gallery(name), later.get(name, LaterChanges()))
                    for name in sorted(state.galleries)
                ]
                before_commit()
                store.commit([draft])
            finally:
                store.discard([draft])
        return restored
