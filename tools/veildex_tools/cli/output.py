"""Results go to standard output as a table, JSON Lines or CSV. All else goes to standard error."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from itertools import chain, islice
from typing import IO, Any

import click

from veildex_tools.cli.options import bundle

Record = Mapping[str, Any]
_MEASURED_ROWS = 1000  # A table takes its widths from these, so that it can stream.


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=datetime.isoformat)


def _shown(value: Any) -> str:
    if isinstance(value, datetime):
        return value.astimezone().isoformat(timespec="seconds")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, Mapping):
        return _shown([f"{name}={_shown(each)}" for name, each in value.items()])
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value))
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def _cell(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        return _json(value)
    if isinstance(value, datetime):
        return value.isoformat()
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@", "'")) else text


def write_csv(stream: IO[str], columns: Sequence[str], records: Iterable[Record]) -> None:
    """Text is quoted, and has an apostrophe before it where a spreadsheet would take it for a formula."""
    csv.writer(stream, lineterminator="\n").writerow(columns)
    writer = csv.writer(stream, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([_cell(record.get(name)) for name in columns] for record in records)


def write_json(stream: IO[str], record: Record) -> None:
    """For people to read, as well as programs."""
    stream.write(_json(record, indent=2) + "\n")


def _write_table(rows: Iterator[Sequence[str]]) -> None:
    measured = list(islice(rows, _MEASURED_ROWS))
    widths = [max(map(len, column)) for column in zip(*measured, strict=True)]
    sys.stdout.writelines(
        "  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in chain(measured, rows)
    )


@dataclass(frozen=True)
class Printer:
    as_json: bool = False
    as_csv: bool = False

    def __post_init__(self) -> None:
        if self.as_json and self.as_csv:
            raise click.UsageError("give either --json or --csv")

    def rows(self, columns: Sequence[str], records: Iterable[Record]) -> None:
        """A line for each record. JSON has all of its fields; a table and CSV have `columns`."""
        rest = iter(records)
        records = chain(list(islice(rest, 1)), rest)  # A failure at the start prints no header.
        if self.as_json:
            sys.stdout.writelines(_json(record) + "\n" for record in records)
        elif self.as_csv:
            write_csv(sys.stdout, columns, records)
        else:
            _write_table(chain([columns], ([_shown(each.get(name)) for name in columns] for each in records)))

    def record(self, record: Record) -> None:
        """One record, which a table shows as a line for each field."""
        if self.as_json or self.as_csv:
            self.rows(list(record), [record])
        else:
            _write_table([name, _shown(value)] for name, value in record.items())


with_printer = bundle(
    "printer",
    Printer,
    click.option("--json", "as_json", is_flag=True, help="Print a JSON object on each line."),
    click.option("--csv", "as_csv", is_flag=True, help="Print CSV."),
)


def say(message: str) -> None:
    click.echo(printable(message), err=True)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def confirm(question: str, yes: bool) -> None:
    """Go on only with --yes, or a yes typed at a terminal."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise click.UsageError(f"{printable(question)} There is no terminal to ask at; give --yes")
    click.confirm(printable(question), abort=True, err=True)


@contextmanager
def progress(title: str, total: int | None = None, unit: str = "rows") -> Iterator[Callable[[int], object]]:
    """Yields a function that advances a bar, which shows only on a terminal."""
    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit=f" {unit}", disable=None, leave=False, delay=0.5) as bar:
        yield bar.update
