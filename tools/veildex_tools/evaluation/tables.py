"""Collect each round's measurements, and give their means with 95% intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
from scipy.special import stdtrit  # type: ignore[import-untyped]

Row = dict[str, Any]


def summarise(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the half-width of its Student interval, over the rounds in which it is defined."""
    known = [value for value in values if not math.isnan(value)]
    mean = round(float(np.mean(known)), 6) if known else None
    if len(known) < 2:
        return mean, None
    error = np.std(known, ddof=1) / math.sqrt(len(known))
    return mean, round(float(stdtrit(len(known) - 1, 0.975) * error), 6)


class Table:
    """A row for each combination of `keys`. Each measure has a second column, `<measure>_ci95`."""

    def __init__(self, keys: str, measures: str) -> None:
        self._keys, self._measures = keys.split(), measures.split()
        self._rounds: dict[tuple[Any, ...], list[Mapping[str, float]]] = {}
        self.columns = [*self._keys, *self._measures, *(f"{name}_ci95" for name in self._measures)]

    def add(self, *key: Any, **measured: SupportsFloat) -> None:
        self._rounds.setdefault(key, []).append({name: float(value) for name, value in measured.items()})

    def rows(self, **wanted: Any) -> list[Row]:
        """The rows whose keys have the `wanted` values, in the order in which they were first added."""
        found = []
        for key, rounds in self._rounds.items():
            row = dict(zip(self._keys, key, strict=True))
            if wanted.items() <= row.items():
                for name in self._measures:
                    row[name], row[f"{name}_ci95"] = summarise([each.get(name, math.nan) for each in rounds])
                found.append(row)
        return found
