"""Collect each round's measurements, and give their means with 95% intervals."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import numpy as np
from scipy.special import stdtrit as student_quantile  # type: ignore[import-untyped]

Row = dict[str, Any]
_DIGITS = 6


def summarise(values: Sequence[float]) -> tuple[float | None, float | None]:
    """The mean and the half-width of its Student interval, over the rounds in which it is defined."""
    known = [value for value in values if not math.isnan(value)]
    mean = round(float(np.mean(known)), _DIGITS) if known else None
    if len(known) < 2:
        return mean, None
    standard_error = np.std(known, ddof=1) / math.sqrt(len(known))
    half_width = student_quantile(len(known) - 1, 0.975) * standard_error
    return mean, round(float(half_width), _DIGITS)


class Table:
    """A row for each combination of `keys`. Each measure has a second column, `<measure>_ci95`."""

    def __init__(self, *, keys: Sequence[str], measures: Sequence[str]) -> None:
        self._keys, self._measures = keys, measures
        self._rounds_by_key: dict[tuple[Any, ...], list[Mapping[str, float]]] = {}
        self.columns = [*keys, *measures, *(f"{name}_ci95" for name in measures)]

    def add(self, *key: Any, **measured: SupportsFloat) -> None:
        """Add one round's measurements to the row with these values of the keys."""
        rounds = self._rounds_by_key.setdefault(key, [])
        rounds.append({name: float(value) for name, value in measured.items()})

    def rows(self, **wanted: Any) -> list[Row]:
        """The rows whose keys have the `wanted` values, in the order in which they were first added."""
        rows = []
        for key, rounds in self._rounds_by_key.items():
            row = dict(zip(self._keys, key, strict=True))
            if any(row[name] != value for name, value in wanted.items()):
                continue
            for name in self._measures:
                values = [measured.get(name, math.nan) for measured in rounds]
                row[name], row[f"{name}_ci95"] = summarise(values)
            rows.append(row)
        return rows


def empty_tables() -> dict[str, Table]:
    """Every table of an evaluation, by the name of its CSV file."""
    return {
        "closed_set": Table(
            keys=["scheme", "pattern_bits"],
            measures=["hit_rate", "penetration", "true_penetration", "bins", "probe_patterns", "visited"],
        ),
        "open_set": Table(keys=["scheme", "scenario", "max_bins"], measures=["fnir", "penetration"]),
        "exhaustive": Table(keys=["scheme", "scenario"], measures=["fnir", "rank_1"]),
        "det": Table(keys=["scheme", "scenario", "max_bins", "fpir"], measures=["fnir"]),
        "verification": Table(keys=["scheme", "scenario"], measures=["eer", "fnmr"]),
        "verification_det": Table(keys=["scheme", "scenario", "fmr"], measures=["fnmr"]),
        "ranks": Table(keys=["scheme", "scenario", "rank"], measures=["identification_rate"]),
        "unlinkability": Table(keys=["scheme"], measures=["two_keys", "two_secrets", "one_key"]),
        "fusion": Table(keys=["images"], measures=["fnir", "rank_1", "hit_rate", "penetration"]),
        "thresholds": Table(
            keys=["target_fpir", "threshold", "templates", "extrapolated"], measures=["fpir", "fnir"]
        ),
    }
