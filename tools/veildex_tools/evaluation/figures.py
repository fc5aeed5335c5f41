"""Draw the report's plots, as SVG. A plot with nothing to show is None."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, NullFormatter

from veildex_tools.evaluation import published
from veildex_tools.evaluation.experiment import NORMAL, STOLEN_TOKEN
from veildex_tools.evaluation.rates import FPIR
from veildex_tools.evaluation.settings import COSINE
from veildex_tools.evaluation.tables import Row, Table

_DRAWN_BINS = (1, 3, 5, 8, 11, 14)
_STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.hspace": 0.08,
    "font.size": 10,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "svg.hashsalt": "veildex",  # The same results give the same file.
    "text.parse_math": False,  # A plug-in's name is text.
}


def draw(tables: Mapping[str, Table]) -> dict[str, bytes | None]:
    with matplotlib.rc_context(_STYLE):
        figures = {
            "verification": _verification(tables["verification_det"]),
            "closed_set": _closed_set(tables["closed_set"]),
            "open_set": _open_set(tables["open_set"]),
            "ranks": _ranks(tables["ranks"]),
            **{scenario: _det(tables["det"], scenario) for scenario in (NORMAL, STOLEN_TOKEN)},
        }
        return {name: _svg(figure) if figure else None for name, figure in figures.items()}


def _svg(figure: Figure) -> bytes:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    # One legend serves all the panels. Matplotlib starts the label of an unnamed line with an underscore.
    named = {label: line for label, line in lines.items() if not label.startswith("_")}
    figure.legend(named.values(), named.keys(), loc="outside lower center", ncols=min(len(named), 4))
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _schemes(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(row["scheme"] for row in rows))


def _panels(schemes: Sequence[str], x_label: str, y_label: str) -> tuple[Figure | None, dict[str, Any]]:
    """A panel for each scheme, two to a line."""
    if not schemes:
        return None, {}
    grid_rows, grid_columns = (len(schemes) + 1) // 2, min(len(schemes), 2)
    figure = Figure((9, 0.7 + 3 * grid_rows), layout="constrained")
    panels = {}
    for number, scheme in enumerate(schemes, 1):
        panels[scheme] = figure.add_subplot(grid_rows, grid_columns, number)
        panels[scheme].set(title=scheme, xlabel=x_label, ylabel=y_label, ylim=(-2, 103))
    return figure, panels


def _curve(axes: Any, rows: Sequence[Row], x: str, y: str, label: str, **style: Any) -> None:
    """`y` in percent, in a band that is its interval."""

    def column(name: str) -> Any:
        return np.array([row[name] for row in rows], float)  # An empty cell becomes NaN, and is not drawn.

    mean, half_width = column(y), column(f"{y}_ci95")
    (line,) = axes.plot(column(x), 100 * mean, label=label, markersize=4, **style)
    low, high = 100 * (mean - half_width), 100 * (mean + half_width)
    axes.fill_between(column(x), low, high, facecolor=line.get_color(), alpha=0.2)


def _closed_set(table: Table) -> Figure | None:
    figure, panels = _panels(_schemes(table.rows()), "Pattern bits, K", "%")
    for scheme, axes in panels.items():
        rows = table.rows(scheme=scheme)
        _curve(axes, rows, "pattern_bits", "hit_rate", "Hit rate", color="C0", marker="o")
        _curve(axes, rows, "pattern_bits", "penetration", "Penetration", color="C1", marker="s")
        _curve(axes, rows, "pattern_bits", "true_penetration", "True work", color="C1", linestyle=":")
        for (name, bits), paper in published.CLOSED_SET.items():
            if name == scheme:
                percents = [paper.hit_rate_percent, paper.penetration_percent]
                axes.plot([bits, bits], percents, "kx", markersize=5, label="The paper")
    return figure


def _open_set(table: Table) -> Figure | None:
    figure, panels = _panels(_schemes(table.rows()), "Bins visited, z", "%")
    for scheme, axes in panels.items():
        for scenario, name, line in ((STOLEN_TOKEN, "stolen token", "-"), (NORMAL, "normal", "--")):
            rows = table.rows(scheme=scheme, scenario=scenario)
            _curve(axes, rows, "max_bins", "fnir", f"FNIR, {name}", color="C0", linestyle=line)
            _curve(axes, rows, "max_bins", "penetration", f"Penetration, {name}", color="C1", linestyle=line)
        axes.set_xticks([1, 4, 8, 12, 16])
    return figure


def _det(table: Table, scenario: str) -> Figure | None:
    figure, panels = _panels(_schemes(table.rows(max_bins=1)), "FPIR, %", "FNIR, %")
    shades = matplotlib.colormaps["viridis_r"](np.linspace(0.1, 0.9, len(_DRAWN_BINS)))
    for scheme, axes in panels.items():
        for bins, shade in zip(_DRAWN_BINS, shades, strict=True):
            rows = table.rows(scheme=scheme, scenario=scenario, max_bins=bins)
            _curve(axes, rows, "fpir", "fnir", f"z = {bins}", color=shade)
        rows = table.rows(scheme=scheme, scenario=scenario, max_bins=None)
        _curve(axes, rows, "fpir", "fnir", "Exhaustive", color="black")
        _curve(axes, table.rows(scheme=COSINE), "fpir", "fnir", "Unprotected cosine", color="C3", ls="--")
        axes.axvline(FPIR, color="grey", linewidth=0.8)
        _log_percent_x(axes)
    return figure


def _verification(table: Table) -> Figure:
    figure = Figure((9, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="FMR, %", ylabel="FNMR, %")
    for scheme in _schemes(table.rows()):
        _curve(axes, table.rows(scheme=scheme, scenario=STOLEN_TOKEN), "fmr", "fnmr", scheme, marker="o")
    axes.set_ylim(bottom=0)
    _log_percent_x(axes)
    return figure


def _log_percent_x(axes: Any) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda rate, _: f"{100 * rate:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())


def _ranks(table: Table) -> Figure:
    figure = Figure((9, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Rank", ylabel="Mates at this rank or better, %", xscale="log")
    for scheme in _schemes(table.rows()):
        rows = table.rows(scheme=scheme, scenario=STOLEN_TOKEN)
        _curve(axes, rows, "rank", "identification_rate", scheme, marker="o")
    axes.xaxis.set_major_formatter("{x:g}")
    # Stretched near 100%, where good schemes lie close together.
    axes.set_yscale("function", functions=(lambda rate: np.arcsinh(rate - 100), lambda y: 100 + np.sinh(y)))
    axes.yaxis.set_major_locator(FixedLocator([0, 50, 70, 80, 90, 95, 98, 99, 100]))
    return figure
