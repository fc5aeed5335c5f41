"""Which subjects are taken for one person.

Direct pairs connect subjects into groups. A pair that rests on a hub does not, since one bad capture
would chain all whom it matches. But where most of the subjects that pairs connect match each other
too, no chain is involved: that is one face under many ids, and all of them are a group.
"""

from collections.abc import Iterable

import numpy as np

from veildex_server.engine.comparing import Ints

Links = Iterable[tuple[int, int]]  # the two subjects of each pair


class _Components:
    """The sets of subjects that pairs connect, by union-find."""

    def __init__(self, subjects: int) -> None:
        self._parents = np.arange(subjects)
        self._pairs = np.zeros(subjects, np.int64)  # for each subject, the pairs that it comes first in

    def connect(self, links: Links) -> None:
        parents, pairs = self._parents.data, self._pairs.data  # Views that Python indexes quickly.

        def root(subject: int) -> int:
            while parents[subject] != subject:
                parents[subject] = parents[parents[subject]]
                subject = parents[subject]
            return subject

        for a, b in links:
            pairs[a] += 1
            parents[root(b)] = root(a)

    def roots(self) -> Ints:
        """For each subject, the one that stands for its set."""
        roots = self._parents.copy()
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]
        return roots

    def close_knit(self) -> Ints:
        """For each subject, its root if over half of the possible pairs in its set are pairs; or else -1."""
        roots = self.roots()
        sizes, pairs = np.bincount(roots), np.bincount(roots, self._pairs)
        return np.where((4 * pairs > sizes * (sizes - 1))[roots], roots, -1)


class Groups:
    """Numbered from 1, in the order in which `of_pair` is first asked about them."""

    def __init__(self, subjects: int, direct: Links, by_hubs: Links) -> None:
        components = _Components(subjects)
        components.connect(direct)
        direct_roots = components.roots()
        components.connect(by_hubs)
        close_roots = components.close_knit()
        roots = np.where(close_roots >= 0, close_roots, direct_roots)
        self.count = int(np.count_nonzero(np.bincount(roots) > 1))
        self._roots, self._is_close = roots.data, (close_roots >= 0).data
        self._numbers, self._last = np.zeros(subjects, np.int64).data, 0

    def of_pair(self, subject: int, direct: bool) -> int | None:
        """The group of a pair that has this subject; None if it only rests on a hub."""
        if not (direct or self._is_close[subject]):
            return None
        root = self._roots[subject]
        if not self._numbers[root]:
            self._numbers[root] = self._last = self._last + 1
        return self._numbers[root]
