"""Measure a calibration again as its gallery grows, with the strangers that it kept.

It has a thread of its own, since a long measurement must not make an erasure late.
"""

import logging
import threading
from contextlib import suppress
from dataclasses import replace

from veildex.errors import UnavailableError, VeildexError
from veildex_server.engine.thresholds import Calibrator
from veildex_server.engine.values import CalibrationOptions, CallerCheck
from veildex_server.engine.writer import Writer
from veildex_server.index.searcher import Searcher
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery
from veildex_server.storage.store import Store

_log = logging.getLogger(__name__)
_GROWTH = 1.1  # Until then the threshold tightens by the calibration's own bound, at little cost in mates.
_TICK_S = 1.0


class Recalibration:
    def __init__(self, store: Store, searcher: Searcher, writer: Writer) -> None:
        self._store, self._searcher, self._writer = store, searcher, writer
        self._failed_at: dict[int, int] = {}  # the gallery's size, by the number of the strangers' file
        self._turn = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="recalibration", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _require_running(self) -> None:
        if self._stopping.is_set():
            raise UnavailableError("veildex is shutting down")

    def _run(self) -> None:
        while not self._stopping.wait(_TICK_S):
            if not self._store.takes_no_writes:
                with suppress(UnavailableError):  # The next leader, or the next start, takes it up.
                    self.catch_up(self._require_running)

    def catch_up(self, check_caller: CallerCheck) -> None:
        """Measure every gallery that is due."""
        with self._turn:
            for gallery in self._store.state.galleries.values():
                if len(gallery.collections) == 1:
                    self._measure_if_due(gallery, check_caller)

    def _measure_if_due(self, gallery: Gallery, check_caller: CallerCheck) -> None:
        (collection,) = gallery.collections
        kept, calibration = collection.strangers, collection.calibration
        if not kept or not calibration:
            return
        if gallery.templates < _GROWTH * max(calibration.templates, self._failed_at.get(kept.number, 0)):
            return

        def apply(draft: Draft) -> None:
            current = draft.state.gallery(gallery.name)
            if len(current.collections) == 1 and current.collections[0].strangers is kept:
                measured = replace(
                    current.collections[0], threshold=evidence.threshold, calibration=evidence.calibration
                )
                draft.put(current.with_collection(0, measured))

        calibrator = Calibrator(self._store, self._searcher, gallery.name, collection.format, check_caller)
        try:
            evidence, _ = calibrator.measure(kept.words, None, CalibrationOptions(calibration.fpir))
            self._writer.write(apply)
        except UnavailableError:
            raise
        except VeildexError as error:
            check_caller()
            self._failed_at[kept.number] = gallery.templates
            # The error's own text may name a subject.
            _log.warning("gallery %r could not be calibrated again: %s", gallery.name, type(error).__name__)
        else:
            _log.info(
                "gallery %r was calibrated again, to the threshold %d", gallery.name, evidence.threshold
            )
