"""Results as rows, and rows as Markdown tables and a plot."""

import json
import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from veildex_tools.cli.output import printable

Row = dict[str, Any]  # "table" says where it goes, and every other key is a column
_SHARES = {"mates_found", "kept", "penetration", "strangers_penetration", "bits_read", "strangers_hit"}


def note(name: str, value: object) -> Row:
    return {"table": "Run", "name": name, "value": value}


def target(name: str, measured: float, *, least: float = 0, most: float = float("inf")) -> Row:
    bound = f"{least:g}" if least == most else f"at least {least:g}" if least else f"at most {most:g}"
    verdict = "met" if least <= measured <= most else "missed"
    return {"table": "Targets", "name": name, "target": bound, "measured": measured, "verdict": verdict}


def machine() -> Iterator[Row]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    model = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    yield note("machine", f"{os.cpu_count()} cores, {model or platform.machine()}, {platform.system()}")
    yield note("versions", f"veildex {version('veildex')}, Python {platform.python_version()}")


def _cell(column: str, value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and column in _SHARES:
        return f"{value:.2%}" if value >= 0.01 else f"{100 * value:.2g}%"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else printable(str(value)).replace("|", r"\|")


def tables(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """The notes on the run first and the targets last. Within a table, the widest gaps first."""
    found: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: {"Run": -1, "Targets": 1}.get(row["table"], 0)):
        found.setdefault(row["table"], []).append(row)
    return {title: sorted(own, key=lambda row: -row.get("gap", 0)) for title, own in found.items()}


def json_lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for own in tables(rows).values() for row in own)


def markdown(rows: Iterable[Row]) -> str:
    text = ""
    for title, own in tables(rows).items():
        keys = dict.fromkeys(key for row in own for key in row if key != "table")
        columns = [key for key in keys if any(row.get(key) is not None for row in own)]
        lines = [[column.replace("_", " ") for column in columns], ["---"] * len(columns)]
        lines += [[_cell(column, row.get(column)) for column in columns] for row in own]
        text += f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines) + "\n"
    return text


def _plot(ladders: Mapping[str, Sequence[Row]], path: Path) -> None:
    """Recall against speed: a panel for each table, and a line for each name in it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5 * len(ladders)), layout="constrained")
    for place, (title, rows) in enumerate(ladders.items(), 1):
        axes = figure.add_subplot(len(ladders), 1, place, title=title, yscale="log", xlim=(90, 100.2))
        for name in dict.fromkeys(row["name"] for row in rows if "kept" in row):
            points = [(100 * row["kept"], 1000 / row["median_ms"]) for row in rows if row["name"] == name]
            style = "k*" if name == "FAISS flat" else "o-" if name.startswith("veildex") else "s--"
            axes.plot(*zip(*points, strict=True), style, label=name)
        axes.axvline(99, color="grey", linewidth=0.5)
        axes.set(xlabel="mates found, of those that exact search finds (%)", ylabel="probes a second")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)


def save(rows: Sequence[Row], folder: Path) -> None:
    (folder / "results.md").write_text(markdown(rows), encoding="utf-8")
    (folder / "results.jsonl").write_text(json_lines(rows))
    ladders = {title: own for title, own in tables(rows).items() if title.startswith("Recall against speed")}
    if ladders:
        _plot(ladders, folder / "recall.png")
