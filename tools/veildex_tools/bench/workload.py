"""What is searched: mates hidden among distractors that are drawn from the same population."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veildex import InvalidInputError, Key, Protector, Templates
from veildex.output import private_file
from veildex.protection.embeddings import unit_rows

Floats = NDArray[np.float32]
_CHUNK_ROWS = 4096
_MATES_MAX = 2000
_STRANGERS_MAX = 1000
_PEOPLE_MIN = 20  # of each kind
_SYMBOL_BITS = {"iom-grp": 4, "iom-urp": 6}  # at their default parameters


@dataclass(frozen=True)
class People:
    origin: str
    references: Floats  # one embedding of each subject who is enrolled
    mated: Floats  # another of the same subjects, in the same order
    strangers: Floats
    mean: Floats
    factor: Floats  # factor.T @ factor is the covariance between subjects
    is_easy: bool = False

    def draw(self, count: int, random: np.random.Generator) -> Floats:
        drawn = random.standard_normal((count, len(self.factor)), np.float32) @ self.factor
        drawn += self.mean
        return drawn


def fitted(embeddings: NDArray[Any], subjects: Sequence[str], seed: int) -> People:
    """Those with several embeddings are the mates, but at least a third of all are kept as strangers."""
    unit, random, rows = unit_rows(embeddings, None, 0), np.random.default_rng(seed), defaultdict(list)
    for row in random.permutation(len(unit)).tolist():
        rows[subjects[row]].append(row)
    ranked = sorted(rows.values(), key=lambda own: len(own) < 2)
    mates = min(sum(len(own) > 1 for own in ranked), len(ranked) * 2 // 3, _MATES_MAX)
    if mates < _PEOPLE_MIN:
        raise InvalidInputError(
            f"expected at least {_PEOPLE_MIN * 3 // 2} subjects, {_PEOPLE_MIN} of them with two embeddings; "
            f"received {len(ranked):,} subjects. Leave the file out to use synthetic ones"
        )
    firsts = unit[[own[0] for own in ranked]]
    variances, axes = np.linalg.eigh(np.cov(firsts, rowvar=False))
    used = np.cumsum(variances) > 1e-4 * variances.sum()  # Face models leave most axes all but empty.
    factor = (axes[:, used] * np.sqrt(variances[used])).T.astype(np.float32, order="C")
    mated, strangers = unit[[own[1] for own in ranked[:mates]]], firsts[mates:][:_STRANGERS_MAX]
    origin = "real mates and strangers, among distractors from a normal distribution fitted to them"
    return People(origin, firsts[:mates], mated, strangers, firsts.mean(axis=0), factor)


def synthetic(seed: int, dimension: int = 512, *, is_easy: bool = False) -> People:
    """Shaped like a face model's: about 100 effective dimensions, and mates at a similarity near 0.65.

    An easy model, which suits an index of floats, has 57 dimensions and mates near 0.8.
    """
    random, rank = np.random.default_rng(seed), min(dimension, 160)
    axes = np.linalg.qr(random.standard_normal((dimension, rank)))[0].T
    factor = (axes * np.exp(-np.arange(rank) / (57 if is_easy else 110))[:, None]).astype(
        np.float32, order="C"
    )
    references, noise, strangers = random.standard_normal((3, _MATES_MAX, rank), np.float32) @ factor
    similarity = random.beta(*((16, 4) if is_easy else (9, 5)), (_MATES_MAX, 1)).astype(np.float32)
    mated = similarity * references + np.sqrt(1 - similarity**2) * noise
    mean = np.zeros(dimension, np.float32)
    references, mated, strangers = (unit_rows(each, None, 0) for each in (references, mated, strangers))
    origin = "all synthetic" + ", from an easy model" * is_easy
    return People(origin, references, mated, strangers[:_STRANGERS_MAX], mean, factor, is_easy)


def cache_path(cache: Path | None, kind: str, *inputs: object) -> Path | None:
    """Where the cache keeps what these inputs determine."""
    if cache is None:
        return None
    digest = hashlib.sha256()
    for each in inputs:
        digest.update(each.data if isinstance(each, np.ndarray) else repr(each).encode())
    cache.mkdir(0o700, parents=True, exist_ok=True)
    return cache / f"{kind}-{digest.hexdigest()[:32]}"


class Workload:
    """`size` templates, one for each subject. Row `mate_rows[i]` is the mate of the probe `mated[i]`."""

    def __init__(
        self, people: People, size: int, scheme: str, bits: int, seed: int, cache: Path | None
    ) -> None:
        self.people, self.size, self._seed, self._cache = people, size, seed, cache
        self.key = Key(hashlib.sha256(f"benchmark {seed}".encode()).digest())  # no secret
        width: Any = {"m": bits // _SYMBOL_BITS[scheme]} if scheme in _SYMBOL_BITS else {"bits": bits}
        self.protector = Protector(self.key, dimension=len(people.mean), scheme=scheme, **width)
        self.format = self.protector.format
        random, mates = np.random.default_rng([seed, 1]), min(len(people.mated), size // 2)
        self._ids = random.permutation(size)
        self.mate_rows = random.choice(size, mates, replace=False)
        self.mated: Any = self.protector.probe(people.mated[:mates])
        self.strangers: Any = self.protector.probe(people.strangers)

    def with_embeddings_as_probes(self) -> Self:
        """For methods that protect their own probes, on the clock."""
        self.mated, self.strangers = self.people.mated[: len(self.mate_rows)], self.people.strangers
        return self

    def subjects(self, rows: Any = slice(None)) -> list[str]:
        """Ids of one length, in random order."""
        return [f"s{number:09}" for number in self._ids[rows].tolist()]

    @cached_property
    def templates(self) -> Templates:
        inputs = self.people.mean, self.people.factor, self.format.id, self._seed, self.size, _CHUNK_ROWS
        path = cache_path(self._cache, "distractors", *inputs, np.__version__)
        if path and path.exists():
            bits = np.load(path)
        else:
            bits = self._distractors()
            if path:
                with private_file(path, overwrite=True) as file:
                    np.save(file, bits)
        bits[self.mate_rows] = self.protector.protect(self.people.references[: len(self.mate_rows)]).bits
        return Templates(bits, self.format)

    @cached_property
    def rekeyed(self) -> Templates:
        """The same bits under the name of another key, which cost a renewal the same as new ones."""
        return Templates(self.templates.bits, replace(self.format, key_id=self.key.derive("next").id))

    def embeddings(self) -> Iterator[Floats]:
        """Those of `templates`, at length 1, some rows at a time."""
        for first in range(0, self.size, _CHUNK_ROWS):
            chunk = unit_rows(self._drawn(first), None, 0)
            mates = np.flatnonzero((first <= self.mate_rows) & (self.mate_rows < first + _CHUNK_ROWS))
            chunk[self.mate_rows[mates] - first] = self.people.references[mates]
            yield chunk

    def _drawn(self, first: int) -> Floats:
        random = np.random.default_rng([self._seed, 2, first])
        return self.people.draw(min(_CHUNK_ROWS, self.size - first), random)

    def _distractors(self) -> NDArray[np.uint8]:
        bits = np.empty((self.size, self.format.row_bytes), np.uint8)

        def fill(first: int) -> None:
            bits[first : first + _CHUNK_ROWS] = self.protector.protect(self._drawn(first)).bits

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(fill, range(0, self.size, _CHUNK_ROWS)))
        return bits
