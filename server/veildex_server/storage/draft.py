"""A write in the making: the next snapshot, and the bytes that must be on the disk before it is real."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from veildex.templates import TemplateFormat
from veildex_server.kernels.jit import Ints, Words
from veildex_server.storage import blocks, strangers, tails
from veildex_server.storage.mapping import FileMap
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.segment import Segment
from veildex_server.storage.state import Collection, Gallery, Selection, State


class Append(NamedTuple):
    file_name: str
    offset: int
    data: bytes


def merged(appends: Iterable[Append]) -> list[Append]:
    """One for each file."""
    by_file: dict[str, list[Append]] = {}
    for append in appends:
        by_file.setdefault(append.file_name, []).append(append)
    return [run[0]._replace(data=b"".join(each.data for each in run)) for run in by_file.values()]


class Draft:
    def __init__(self, state: State, folder: Path, next_number: Callable[[], int]) -> None:
        self.state = state
        self.appends: list[Append] = []
        self.new_files: dict[str, FileMap | None] = {}  # by name, each with its map
        self.receipts: dict[bytes, bytes] = {}  # the answers to requests, by their keys
        self.archived_receipts: list[bytes] = []  # keys that the catalog no longer needs
        self.adds_rows = False
        self.ends_erasure = False  # A cluster's members must each clean their folder before they hold it.
        self._folder, self._next_number = folder, next_number

    def put(self, gallery: Gallery) -> None:
        self.state = self.state.with_gallery(gallery)

    def drop(self, name: str) -> None:
        others = dict(self.state.galleries)
        del others[name]
        self.state = replace(self.state, galleries=others)
        self.owe_erasure()

    def set_tokens(self, tokens: bytes) -> None:
        self.state = replace(self.state, tokens=tokens)

    def owe_erasure(self) -> None:
        if self.state.unerased_since is None:
            self.state = replace(self.state, unerased_since=time.time())

    def new_enrolments(self, count: int) -> Ints:
        first = self.state.next_enrolment
        self.state = replace(self.state, next_enrolment=first + count)
        return np.arange(first, first + count)

    def keep_strangers(self, words: Words, format: TemplateFormat) -> strangers.Strangers:
        """Write their file, for a collection to name."""
        self.adds_rows = True
        kept = strangers.write(self._folder, self._next_number(), words, format)
        self.new_files[kept.file_name] = None
        return kept

    def mutate(
        self,
        gallery: Gallery,
        *,
        kill: Iterable[Selection] = (),
        add: Iterable[tuple[int, StoredRows]] = (),
        subjects: int = 0,
    ) -> None:
        """The one change to a gallery's rows: some die, and others join the collection with a given index.

        `kill` names each segment at most once. `subjects` is what the number of subjects gains.
        """
        survivors = gallery.without(kill)
        if survivors is not gallery:
            self.owe_erasure()
        collections = list(survivors.collections)
        added: dict[int, list[StoredRows]] = {}
        for index, rows in add:
            if len(rows):
                added.setdefault(index, []).append(rows)
        for index, parts in added.items():
            segment = [self._store(gallery, collections[index], parts)]
            collections[index] = collections[index].with_segments(segment, segment)
        self.put(replace(gallery, collections=tuple(collections), subjects=gallery.subjects + subjects))

    def _store(self, gallery: Gallery, collection: Collection, parts: Sequence[StoredRows]) -> Segment:
        self.adds_rows = True
        format, pattern_bits = collection.format, gallery.pattern_bits
        if sum(map(len, parts)) >= tails.capacity(format):
            # Trees take far longer than the rest, so compaction adds them after the commit.
            block = blocks.write(self._folder, self._next_number(), parts, format, pattern_bits, tree=False)
            self.new_files[block.file_name] = block.mapping
            return block
        rows = parts[0] if len(parts) == 1 else StoredRows.concatenate([part.detached() for part in parts])
        before = next((segment for segment in collection.segments if segment.appendable), None)
        tail, record = tails.append(
            before, before.number if before else self._next_number(), rows, format, pattern_bits
        )
        self.appends.append(Append(tail.file_name, tail.size_bytes - len(record), record))
        if before is None:
            self.new_files[tail.file_name] = None
        return tail
