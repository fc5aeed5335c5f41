"""An open data folder with its threads, and everything that can be asked of it.

Any thread may call any method. Gallery names and subject ids arrive normalised. A method that reads holds
a snapshot while it runs, and one that writes hands a change to the writer and returns once it is durable.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import xxhash

from veildex import limits, results
from veildex.errors import StorageError, UnavailableError
from veildex.templates import TemplateFormat
from veildex_server.engine import (
    admission,
    editing,
    enrolment,
    expiry,
    galleries,
    groups,
    identities,
    labels,
    lookup,
    probes,
    roster,
    settling,
    subjects,
    thresholds,
)
from veildex_server.engine.maintenance import Maintenance
from veildex_server.engine.recalibration import Recalibration
from veildex_server.engine.staging import StagedRoster, StagedRows, StagedStrangers, StagedSubjects
from veildex_server.engine.values import (
    Admission,
    Answers,
    CalibrationOptions,
    CallerCheck,
    Details,
    Effect,
    EnrolOptions,
    Figures,
    Mode,
    Packed,
    Pair,
    Query,
    RowBatch,
    SyncOptions,
    Verdict,
    WriteIdentity,
)
from veildex_server.engine.writer import Writer
from veildex_server.index.searcher import Searcher
from veildex_server.storage import backup
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery, State
from veildex_server.storage.store import Store

ERASURE_DEADLINE_S = 3600.0
SCRUB_INTERVAL_S = 6 * 3600.0
_EXPORT_ROWS = 1 << 14


def _present(state: State, name: str) -> Gallery:
    return expiry.present(state.gallery(name))


class Engine:
    _store_class = Store

    def __init__(
        self,
        folder: Path,
        *,
        threads: int | None = None,
        erasure_deadline_s: float = ERASURE_DEADLINE_S,
        scrub_interval_s: float = SCRUB_INTERVAL_S,
        on_expiry: Callable[[str, Effect], None] = lambda gallery, effect: None,
    ) -> None:
        """`on_expiry` is told of each deletion of subjects who have expired, for the audit log."""
        self.folder = folder
        with ExitStack() as parts:
            self._store = parts.enter_context(closing(self._store_class(folder)))
            self._searcher = parts.enter_context(closing(Searcher(threads)))
            self._writer = parts.enter_context(closing(Writer(self._store, on_expiry)))
            maintenance = Maintenance(self._store, self._writer, erasure_deadline_s, scrub_interval_s)
            self._maintenance = parts.enter_context(closing(maintenance))
            recalibration = Recalibration(self._store, self._searcher, self._writer)
            self._recalibration = parts.enter_context(closing(recalibration))
            self._parts = parts.pop_all()
        self.search_threads = self._searcher.threads

    def close(self) -> None:
        """Finish the writes that are waiting, and erase what has been deleted."""
        self._parts.close()

    def observe(self, on_commit: Callable[[float], None], on_job: Callable[[str, float, bool], None]) -> None:
        """Be told the seconds of each commit; and the kind, seconds and success of each background job."""
        self._writer.on_commit, self._maintenance.on_job = on_commit, on_job

    def figures(self) -> Figures:
        state = self._store.state
        each = [galleries.figures(gallery) for gallery in state.galleries.values()]
        return Figures(each, state.unerased_since, self._writer.waiting, self._store.writes_stopped)

    # Galleries

    def gallery_names(self) -> list[str]:
        return sorted(self._store.state.galleries)

    def formats(self, name: str) -> list[TemplateFormat]:
        """One, or during a renewal the old and then the new."""
        return enrolment.live_formats(self._store.state.gallery(name), Mode.ADD)

    def describe(self, name: str) -> results.GalleryInfo:
        return galleries.describe(expiry.present(self._store.state.gallery(name, even_damaged=True)))

    def create_gallery(
        self,
        name: str,
        format: TemplateFormat,
        request: WriteIdentity,
        *,
        threshold: int | None,
        pattern_bits: int,
        tree: bool,
    ) -> Effect:
        return self._writer.write(
            lambda draft: galleries.create(draft, name, format, threshold, pattern_bits, tree), name, request
        )

    def configure(
        self, name: str, request: WriteIdentity, *, threshold: int | None, tree: bool | None, force: bool
    ) -> tuple[results.ThresholdChange | None, Effect]:
        change = None
        if threshold is not None:
            force = force or self._writer.has_seen(name, request)
            with self._store.snapshot() as state:
                change = thresholds.review(
                    self._searcher, state.gallery(name), threshold, force, request.check
                )
        apply = partial(galleries.configure, name=name, threshold=threshold, tree=tree)
        return change, self._writer.write(apply, name, request)

    def drop_gallery(self, name: str, request: WriteIdentity) -> Effect:
        return self._writer.write(partial(galleries.drop, name=name), name, request)

    # Enrolment

    def require_room_for_enrolment(self) -> None:
        self._writer.require_room_for_enrolment()

    def stage_rows(self, name: str, options: EnrolOptions) -> StagedRows:
        """Add batches to this, pass it to `enrol`, and close it."""
        formats = enrolment.live_formats(self._store.state.gallery(name), options.mode)
        return StagedRows(self.folder, name, formats, options)

    def enrol(self, staged: StagedRows, request: WriteIdentity) -> Effect:
        """The answer is each row's enrolment id."""
        if not staged.count:
            return Effect()
        if staged.is_joinable:
            return self.begin_small_enrolment(staged, request).result()
        rows, options, request = staged.rows(), staged.options, staged.identified(request)
        if (
            options.mode != Mode.ADD
            and not options.force
            and not self._writer.has_seen(staged.gallery, request)
        ):
            with self._store.snapshot() as state:
                gallery = enrolment.current(state, staged.gallery, staged.format, options.mode)
                gallery, resolved = expiry.present(gallery), settling.without_aliases(gallery, rows)
                labels.check(
                    self._searcher, gallery, resolved, staged.old_words(), options.mode, request.check
                )
        if options.dry_run:
            return Effect()
        change = partial(
            enrolment.enrol, name=staged.gallery, format=staged.format, rows=rows, options=options
        )
        return self._writer.write(change, staged.gallery, request)

    def begin_small_enrolment(self, staged: StagedRows, request: WriteIdentity) -> Future[Effect]:
        """`enrol` for rows that are joinable, without waiting. Those that wait together are one append."""
        return self._writer.enrol(staged, staged.identified(request))

    def enrol_if_new(
        self, name: str, batch: RowBatch, request: WriteIdentity, *, force: bool
    ) -> tuple[list[Admission], Effect]:
        with closing(self.stage_rows(name, EnrolOptions(force=force))) as staged:
            staged.add(batch)
            limits.within("the number of rows", staged.count, 1, limits.STAGED_ROWS_MAX)
            request = staged.identified(request)
            captures = [batch.templates, *batch.old_templates]
            return admission.enrol_if_new(
                self._store, self._searcher, self._writer, staged, captures, request
            )

    def stage_roster(self, name: str) -> StagedRoster:
        """Add batches to this, pass it to `sync`, and close it."""
        return StagedRoster(self.folder, name, self.formats(name))

    def sync(
        self, staged: StagedRoster, options: SyncOptions, request: WriteIdentity
    ) -> tuple[results.RosterChanges, Effect]:
        work = roster.Sync(staged, options)
        return work.run(self._store, self._searcher, self._writer, staged.identified(request))

    def stage_subjects(self, name: str) -> StagedSubjects:
        """Add subjects to this, and pass it to `delete`."""
        return StagedSubjects(self._store.state.gallery(name).name)

    def delete(self, staged: StagedSubjects, request: WriteIdentity, *, missing_ok: bool) -> Effect:
        """The answer is how many subjects were deleted."""
        name, wanted = staged.gallery, staged.ranked()
        request = request._replace(content=request.content + xxhash.xxh3_64_digest(wanted.data.data))
        change = partial(subjects.delete, name=name, subjects=wanted, missing_ok=missing_ok)
        return self._writer.write(change, name, request)

    # Searching

    def _answers(self, gallery: Gallery, query: Query, batch: probes.ByCollection) -> Answers:
        question, within = lookup.interpret(gallery, query)
        answers = lookup.search(self._searcher, gallery, batch, question, within)
        return Answers(answers, question.keep - query.decides, gallery.templates, gallery.template_bits)

    def search(self, query: Query, templates: Sequence[Packed], count: int = 1) -> Answers:
        """Answer `count` probes at once. `templates` has an entry for each format."""
        with self._store.snapshot() as state:
            gallery = _present(state, query.gallery)
            batch = probes.unpack(gallery, templates)
            probes.require_count(batch, count)
            return self._answers(gallery, query, batch)

    def search_in_batches(self, query: Query, templates: Sequence[Packed]) -> Generator[Answers]:
        """Answer any number of probes. Each batch is bounded in time, and no snapshot is held between two."""
        first, count = 0, None
        while count is None or first < count:
            with self._store.snapshot() as state:
                gallery = _present(state, query.gallery)
                every = probes.unpack(gallery, templates)
                count = probes.count_of(every)
                end = first + lookup.batch_size(gallery, lookup.interpret(gallery, query)[0])
                if not count:
                    return
                answers = self._answers(gallery, query, probes.part(every, first, end))
            yield answers
            first = end

    def search_by_enrolment(self, query: Query, enrolment: int) -> Answers:
        """With a stored template as the probe, and without its own subject."""
        with self._store.snapshot() as state:
            whole = _present(state, query.gallery)
            question, within = lookup.interpret(whole, query)
            others, probe = lookup.stored_probe(whole, enrolment)
            answers = lookup.search(self._searcher, others, probe, question, within)
        return Answers(answers, question.keep - query.decides, others.templates, others.template_bits)

    def search_bits(self, name: str) -> int:
        """The template bits that a probe may be compared with, which bound a search's time."""
        return self._store.state.gallery(name).template_bits

    def verify(
        self,
        name: str,
        subject: str,
        templates: Sequence[Packed],
        threshold: int | None,
        in_groups: Sequence[str] | None,
    ) -> Verdict:
        with self._store.snapshot() as state:
            gallery = _present(state, name)
            probe = probes.unpack(gallery, templates)
            probes.require_count(probe, 1)
            return lookup.verify(gallery, subject, probe, threshold, in_groups)

    # Subjects. Their ids and details are in memory, so reading them takes no lease.

    def subject(self, name: str, subject: str, in_groups: Sequence[str] | None) -> results.Subject:
        return subjects.describe(_present(self._store.state, name), subject, in_groups)

    def subject_with_times(self, name: str, subject: str) -> tuple[results.Subject, list[float]]:
        """With the time of each enrolment."""
        gallery = _present(self._store.state, name)
        return subjects.describe(gallery, subject), subjects.enrolment_times(gallery, subject)

    def subjects(
        self,
        name: str,
        *,
        after: str,
        limit: int,
        in_groups: Sequence[str] | None,
        checks_spelling: bool,
        pending: bool,
    ) -> list[str]:
        gallery = _present(self._store.state, name)
        limits.within("limit", limit, 1, limits.PAGE_SUBJECTS_MAX)
        if in_groups and checks_spelling:
            groups.require_spelt_right(gallery, in_groups)
        return subjects.page(gallery, after, limit, in_groups, pending)

    def update_subject(self, name: str, subject: str, details: Details, request: WriteIdentity) -> Effect:
        def change(draft: Draft) -> Effect:
            expiry.require_not_past(details.expires_at, subject)
            return subjects.update(draft, name, subject, details)

        return self._writer.write(change, name, request)

    def rename(self, name: str, subject: str, to: str, request: WriteIdentity) -> Effect:
        return self._writer.write(lambda draft: identities.rename(draft, name, subject, to), name, request)

    def adjudicate(
        self,
        name: str,
        same: Sequence[Pair],
        different: Sequence[Pair],
        request: WriteIdentity,
        *,
        dry_run: bool,
        require_alike: bool,
    ) -> tuple[list[str], Effect]:
        """The ids that are not enrolled. The answer is how many pairs were merged, and how many marked."""
        applicants: list[str] = []

        def change(draft: Draft) -> Effect:
            verdicts = identities.weigh(draft.state.gallery(name), same, different)
            editing.rewrite(draft, name, verdicts.changes)
            applicants[:] = verdicts.applicants
            return verdicts.effect

        if require_alike:
            with self._store.snapshot() as state:
                labels.require_alike(_present(state, name), same, request.check)
        if dry_run:
            verdicts = identities.weigh(_present(self._store.state, name), same, different)
            return verdicts.applicants, verdicts.effect
        return applicants, self._writer.write(change, name, request)

    def merge(self, name: str, subject: str, into: str, request: WriteIdentity) -> Effect:
        return self._writer.write(lambda draft: identities.merge(draft, name, subject, into), name, request)

    def move_enrolment(self, name: str, enrolment: int, to: str, request: WriteIdentity) -> Effect:
        return self._writer.write(lambda draft: identities.move(draft, name, enrolment, to), name, request)

    def delete_enrolment(self, name: str, enrolment: int, request: WriteIdentity) -> Effect:
        return self._writer.write(
            lambda draft: subjects.delete_enrolment(draft, name, enrolment), name, request
        )

    # Calibration and renewal

    def stage_calibration(self, name: str, options: CalibrationOptions) -> StagedStrangers:
        """Add strangers and mates to this, pass it to `calibrate`, and close it."""
        format = galleries.require_one_format(self._store.state.gallery(name), "calibration").format
        return StagedStrangers(self.folder, name, format, options)

    def calibrate(
        self, staged: StagedStrangers, request: WriteIdentity
    ) -> tuple[results.Calibration, Effect]:
        name, format, options = staged.gallery, staged.format, staged.options
        request = request._replace(content=request.content + staged.digest())
        options = options._replace(force=options.force or self._writer.has_seen(name, request))
        strangers, mates = staged.words(), staged.mates.rows() if staged.mates.count else None
        calibrator = thresholds.Calibrator(self._store, self._searcher, name, format, request.check)
        evidence, report = calibrator.measure(strangers, mates, options)
        if options.dry_run:
            return report, Effect()
        kept = strangers if options.keep_strangers else None
        change = partial(thresholds.apply, name=name, format=format, evidence=evidence, strangers=kept)
        effect = self._writer.write(change, name, request)
        return replace(report, threshold=int(effect.answer[0])), effect  # A repeat gets the first threshold.

    def begin_renewal(
        self, name: str, format: TemplateFormat, threshold: int | None, request: WriteIdentity
    ) -> Effect:
        change = partial(galleries.begin_renewal, name=name, format=format, threshold=threshold)
        return self._writer.write(change, name, request)

    def finish_renewal(self, name: str, drop_pending: bool, request: WriteIdentity) -> Effect:
        """The answer is how many subjects were dropped."""
        change = partial(galleries.finish_renewal, name=name, drop_pending=drop_pending)
        effect = self._writer.write(change, name, request)
        # The old format's files are gone. If this fails, the rest is done within the erasure deadline.
        with suppress(StorageError, UnavailableError):
            self._maintenance.erase()
        return effect

    def cancel_renewal(self, name: str, request: WriteIdentity) -> Effect:
        return self._writer.write(partial(galleries.cancel_renewal, name=name), name, request)

    # The data folder. A generator holds its snapshot until it ends or is closed.

    def export(self, name: str, only: Sequence[str]) -> Generator[results.GalleryInfo | results.Rows]:
        """The gallery's description, and then its live rows; or `only` some subjects' old ones."""
        limits.within("the number of subjects", len(only), 0, limits.PAGE_SUBJECTS_MAX)
        with self._store.snapshot() as state:
            gallery = _present(state, name)
            collection = (
                gallery.collections[0] if only else galleries.require_one_format(gallery, "an export")
            )
            yield galleries.describe(gallery)
            wanted = editing.ranked(only)
            for segment in collection.segments:
                chosen = segment.find(wanted)[0] if only else segment.live_rows()
                for rows in segment.pieces(chosen, _EXPORT_ROWS):
                    yield rows.unpacked(collection.format)

    def _settled_until(self) -> float:
        return self._writer.settled_until

    def backup(self, *, skip_damaged: bool) -> Generator[list[str] | bytes]:
        """The names of the galleries that are left out, and then the bytes of the file."""
        made_at = self._settled_until()  # before the snapshot, or a later write could pass for earlier
        with self._store.snapshot() as state:
            missing = backup.damaged_galleries(state) if skip_damaged else []
            yield missing
            state = replace(state, galleries={name: expiry.present(g) for name, g in state.galleries.items()})
            yield from backup.stream(state, made_at, missing)

    def purge(self) -> None:
        self._maintenance.purge()

    def compact(self, check_caller: CallerCheck) -> None:
        """Finish now what would otherwise go on in the background."""
        self._maintenance.compact(check_caller)
        self.recalibrate(check_caller)

    def recalibrate(self, check_caller: CallerCheck) -> None:
        """Measure again each calibration that kept its strangers, if its gallery has grown."""
        self._recalibration.catch_up(check_caller)

    def check(self) -> list[str]:
        return self._maintenance.check()
