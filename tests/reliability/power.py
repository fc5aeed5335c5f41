"""A disk that loses power: it keeps what was synced, and any part of the rest.

It watches `os.fsync` and LMDB's commits. LMDB is taken at its word: a commit syncs its pages, and then
writes and syncs one sector of a meta page, unless the environment's flags say otherwise.
"""

import mmap
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import lmdb

SECTOR = 512


class Disk:
    def __init__(self, root, chance, patch, on_moment, skipped=None):
        """`on_moment` is called just before each sync. The kind of sync `skipped` does nothing."""
        self.root, self.chance, self.on_moment, self.skipped = root, chance, on_moment, skipped
        self.kinds = set()
        self._durable = {}  # by inode: a file's bytes, or a folder's names and their inodes
        self._held = {}  # open for as long as we watch, so that no inode is reused
        self._committing = None
        self._root = self._hold(root)
        open_lmdb = lmdb.open
        patch(os, "fsync", self._fsync)
        patch(lmdb, "open", lambda path, **options: _Environment(open_lmdb(path, **options), path, self))

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _hold(self, path, folder=None):
        inode = os.stat(path, dir_fd=folder).st_ino
        if inode not in self._held:
            self._held[inode] = os.open(path, os.O_RDONLY, dir_fd=folder)
        return inode

    def _now(self, inode):
        descriptor = self._held[inode]
        try:
            return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        except IsADirectoryError:
            return {name: self._hold(name, descriptor) for name in os.listdir(descriptor)}

    def _fsync(self, descriptor):
        opened = Path(f"/proc/self/fd/{descriptor}")  # This reaches a file that has no name, too.
        path = opened.readlink()
        if path.is_relative_to(self.root):
            caller = sys._getframe(1)
            caller = caller.f_back if caller.f_code.co_name in ("sync", "sync_folder") else caller
            what = "folder" if path.is_dir() else path.suffix[1:] or "file"
            self._sync(self._hold(opened), f"{what} in {caller.f_code.co_name}")

    def _sync(self, inode, kind):
        self.kinds.add(kind)
        self.on_moment()
        if kind != self.skipped:
            self._durable[inode] = self._now(inode)

    @contextmanager
    def committing(self, environment, path):
        inode, flags = self._hold(path), environment.flags()
        metas = self._now(inode)[: 2 * mmap.PAGESIZE]
        yield
        self._committing = inode, metas
        self.on_moment()
        self._committing = None
        if flags["sync"] and flags["metasync"]:
            kind = f"{Path(path).suffix[1:]} in LMDB's commit"
            if kind != self.skipped:
                self._durable[inode] = (
                    self._durable.get(inode, metas)[: len(metas)] + self._now(inode)[len(metas) :]
                )
            self._sync(inode, kind)

    def _torn(self, old, new):
        """Each sector as it was or as it is; or junk, where the file has grown."""
        chance, kept = self.chance, self.chance.choice([0, 0.5, 0.9, 1])
        size = chance.choice([len(old), len(new), chance.randint(*sorted((len(old), len(new))))])
        sectors = []
        for at in range(0, size, SECTOR):
            before, after = old[at : at + SECTOR], new[at : at + SECTOR]
            sector = after + before[len(after) :] if chance.random() < kept else before
            sectors.append(sector + chance.choice([bytes, chance.randbytes])(SECTOR - len(sector)))
        return b"".join(sectors)[:size]

    def wreck(self, inode=None):
        """What might be found if the power went now: bytes, or a dictionary for a folder."""
        inode = inode or self._root
        new = self._now(inode)
        old = self._durable.get(inode, type(new)())
        if isinstance(new, dict):
            names = {name: self.chance.choice([old, new]).get(name) for name in sorted(old | new)}
            return {name: self.wreck(child) for name, child in names.items() if child}
        if self._committing and self._committing[0] == inode:
            new = self._committing[1] + new[len(self._committing[1]) :]
        return new if new == old else self._torn(old, new)


def unpack(wreck, path):
    if isinstance(wreck, bytes):
        return path.write_bytes(wreck)
    path.mkdir()
    for name, child in wreck.items():
        unpack(child, path / name)


class _Environment:
    def __init__(self, inner, path, disk):
        self._inner, self._path, self._disk = inner, path, disk

    def __getattr__(self, name):
        return getattr(self._inner, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._inner.close()

    @contextmanager
    def begin(self, write=False):
        if write:
            with self._disk.committing(self._inner, self._path), self._inner.begin(write=True) as transaction:
                yield transaction
        else:
            with self._inner.begin(write=write) as transaction:
                yield transaction
