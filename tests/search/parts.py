"""What the search tests share: made-up faces, and blocks that no gallery holds."""

import ctypes
import mmap

import numpy as np

import veildex
from support import unpack
from veildex_server.storage import blocks
from veildex_server.storage.rows import StoredRows, to_words
from veildex_server.storage.state import Collection
from veildex_server.storage.texts import Texts

DIMENSION = 96
KEY = veildex.Key(bytes(range(32)))


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def population(random, kind, count):
    faces = unit(random.standard_normal((count, DIMENSION)))
    if kind == "off-centre":
        faces += 0.8 * unit(np.ones((1, DIMENSION)))
    elif kind == "clustered":
        faces += unit(np.random.default_rng(1).standard_normal((6, DIMENSION)))[
            random.integers(6, size=count)
        ]
    return unit(faces)


def mates_at(random, protector, faces, threshold, away=None):
    """For each face, the probe that has turned as far from it as the threshold allows."""
    away = random.standard_normal(faces.shape) if away is None else away
    away = unit(away - faces * (away * faces).sum(axis=1, keepdims=True))
    references, low, high = (
        unpack(protector.protect(faces)),
        np.zeros((len(faces), 1)),
        np.full((len(faces), 1), 2.0),
    )
    for _ in range(11):
        angle = (low + high) / 2
        distances = (
            unpack(protector.protect(faces * np.cos(angle) + away * np.sin(angle))) != references
        ).sum(axis=1)
        within = distances[:, None] <= threshold
        low, high = np.where(within, angle, low), np.where(within, high, angle)
    return protector.probe(faces * np.cos(low) + away * np.sin(low))


def block_of(folder, templates, number=1, pattern_bits=2):
    """With trees, which `number` seeds. Each template's subject and enrolment id are its row from 1."""
    ids = np.arange(1, len(templates) + 1)
    rows = StoredRows(to_words(templates.bits), None, ids, Texts.of(list(map(str, ids))), {})
    return blocks.write(folder, number, [rows], templates.format, pattern_bits, True)


def collection_of(format, *segments):
    return Collection(format, None, None, segments)


def forbid(array):
    """Make the pages of an array unreadable, so that touching them ends the process."""
    assert array.ctypes.data % mmap.PAGESIZE == 0
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(array.ctypes.data), array.nbytes, 0) == 0


def guarded(array, at_end=False):
    """A copy that touches an unreadable page, at its end or at its start."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    forbid(memory[: mmap.PAGESIZE])
    forbid(memory[-mmap.PAGESIZE :])
    start = mmap.PAGESIZE + at_end * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
