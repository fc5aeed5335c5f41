"""The figures of Osorio-Roig, Rathgeb, Otroshi Shahreza, Busch and Marcel, for ArcFace on LFW.

From Tables 3 and 4 of "Indexing Protected Deep Face Templates by Frequent Binary Patterns".
"""

from typing import NamedTuple


class ClosedSet(NamedTuple):
    bins: int
    probe_patterns: float
    visited: float
    hit_rate_percent: float
    penetration_percent: float


class OpenSet(NamedTuple):
    fnir_percent: float  # at an FPIR of 1%
    penetration_percent: float


# By scheme and pattern bits.
CLOSED_SET = {
    ("sign", 3): ClosedSet(8, 8.00, 3.38, 100.00, 47.31),
    ("sign", 4): ClosedSet(16, 16.00, 6.44, 100.00, 43.74),
    ("sign", 5): ClosedSet(32, 32.00, 12.38, 99.96, 41.39),
    ("sign", 6): ClosedSet(63, 63.75, 24.05, 99.50, 39.60),
    ("sign", 7): ClosedSet(126, 116.11, 44.03, 93.43, 34.23),
    ("sign", 8): ClosedSet(251, 150.58, 57.35, 70.31, 17.84),
    ("sign", 9): ClosedSet(451, 132.28, 48.74, 39.37, 4.90),
    ("sign", 10): ClosedSet(698, 89.15, 29.38, 17.71, 0.86),
    ("sign", 11): ClosedSet(940, 51.83, 16.21, 7.02, 0.13),
    ("biohash", 3): ClosedSet(8, 8.00, 3.74, 100.00, 50.50),
    ("biohash", 4): ClosedSet(16, 16.00, 6.95, 100.00, 45.26),
    ("biohash", 5): ClosedSet(32, 32.00, 13.10, 100.00, 42.69),
    ("biohash", 6): ClosedSet(64, 63.77, 25.97, 99.44, 41.29),
    ("biohash", 7): ClosedSet(126, 116.57, 46.32, 93.31, 34.82),
    ("biohash", 8): ClosedSet(250, 151.16, 59.09, 69.94, 17.87),
    ("biohash", 9): ClosedSet(442, 132.15, 47.37, 36.96, 4.29),
    ("biohash", 10): ClosedSet(690, 88.80, 29.48, 17.32, 0.81),
    ("biohash", 11): ClosedSet(953, 51.65, 16.24, 5.64, 0.10),
    ("iom-grp", 3): ClosedSet(8, 8.00, 3.59, 100.00, 49.89),
    ("iom-grp", 4): ClosedSet(16, 16.00, 6.57, 100.00, 44.11),
    ("iom-grp", 5): ClosedSet(32, 32.00, 13.03, 100.00, 42.15),
    ("iom-grp", 6): ClosedSet(63, 64.00, 25.27, 100.00, 40.83),
    ("iom-grp", 7): ClosedSet(126, 128.00, 50.81, 100.00, 40.65),
    ("iom-grp", 8): ClosedSet(253, 255.13, 100.33, 99.52, 39.88),
    ("iom-grp", 9): ClosedSet(464, 464.69, 186.91, 93.46, 34.76),
    ("iom-grp", 10): ClosedSet(749, 606.46, 241.55, 68.80, 17.62),
    ("iom-grp", 11): ClosedSet(991, 537.52, 189.30, 37.24, 4.41),
    ("iom-urp", 3): ClosedSet(4, 8.00, 1.40, 100.00, 82.52),
    ("iom-urp", 4): ClosedSet(8, 16.00, 2.72, 100.00, 70.14),
    ("iom-urp", 5): ClosedSet(17, 32.00, 4.94, 100.00, 60.80),
    ("iom-urp", 6): ClosedSet(32, 63.94, 10.70, 100.00, 55.41),
    ("iom-urp", 7): ClosedSet(59, 126.95, 23.79, 100.00, 51.81),
    ("iom-urp", 8): ClosedSet(123, 250.69, 53.91, 100.00, 50.28),
    ("iom-urp", 9): ClosedSet(213, 472.70, 121.03, 99.51, 48.72),
    ("iom-urp", 10): ClosedSet(385, 751.19, 221.53, 92.94, 42.65),
    ("iom-urp", 11): ClosedSet(593, 874.20, 192.66, 66.52, 21.68),
}

# By scheme, scenario and max_bins.
OPEN_SET = {
    ("sign", "normal", 11): OpenSet(19.76, 66.08),
    ("sign", "stolen_token", 11): OpenSet(19.76, 66.08),
    ("biohash", "normal", 11): OpenSet(23.30, 66.27),
    ("biohash", "stolen_token", 11): OpenSet(23.14, 66.44),
    ("iom-grp", "normal", 11): OpenSet(19.57, 66.28),
    ("iom-grp", "stolen_token", 11): OpenSet(20.37, 66.61),
    ("iom-urp", "normal", 5): OpenSet(22.33, 87.90),
    ("iom-urp", "stolen_token", 5): OpenSet(29.99, 88.59),
}
