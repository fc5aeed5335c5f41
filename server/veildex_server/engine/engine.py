"""An open data folder with its threads."""

from contextlib import ExitStack
from pathlib import Path

from veildex_server.engine.maintenance import Maintenance
from veildex_server.engine.writer import Writer
from veildex_server.index.searcher import Searcher
from veildex_server.storage.store import Store

ERASURE_DEADLINE_S = 3600.0
SCRUB_INTERVAL_S = 6 * 3600.0


class Engine:
    def __init__(
        self,
        folder: Path,
        *,
        threads: int | None = None,
        erasure_deadline_s: float = ERASURE_DEADLINE_S,
        scrub_interval_s: float = SCRUB_INTERVAL_S,
    ) -> None:
        with ExitStack() as parts:
            self.store = Store(folder)
            parts.callback(self.store.close)
            self.searcher = Searcher(threads)
            parts.callback(self.searcher.close)
            self.writer = Writer(self.store)
            parts.callback(self.writer.close)
            self.maintenance = Maintenance(self.store, self.writer, erasure_deadline_s, scrub_interval_s)
            parts.callback(self.maintenance.close)
            self.close = parts.pop_all().close
