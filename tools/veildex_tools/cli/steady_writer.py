"""Enrol one subject after another while something is done to a cluster, and note each pause."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import veildex


class SteadyWriter:
    """For a `with` block. A write that fails ends it, and is raised by the next method that is called."""

    def __init__(self, gallery: veildex.Gallery, templates: veildex.Templates, prefix: str) -> None:
        self.acknowledged: list[str] = []
        self._gallery, self._templates, self._prefix = gallery, templates, prefix
        self._times: list[float] = []
        self._stopping = threading.Event()
        self._pool = ThreadPoolExecutor(1)
        self._writing = self._pool.submit(self._write)

    def _write(self) -> None:
        for number in itertools.takewhile(lambda _: not self._stopping.is_set(), itertools.count()):
            subject = f"{self._prefix}{number}"
            self._gallery.enrol(subject, self._templates[number % len(self._templates)])
            self._times.append(time.monotonic())
            self.acknowledged.append(subject)

    def wait_for(self, writes: int) -> None:
        """Until so many more have been acknowledged."""
        enough = len(self.acknowledged) + writes
        while len(self.acknowledged) < enough:
            if self._writing.done():
                self._writing.result()
            time.sleep(0.01)

    def longest_pause_s(self) -> float:
        return float(np.diff(self._times).max())

    def __enter__(self) -> "SteadyWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._pool.shutdown()
        self._writing.result()
