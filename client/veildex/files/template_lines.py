"""Our own file of templates, in JSON Lines: the format, a line for each template, and their count.

The count is written only once every row is, so a file or pipe that was cut short is refused.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

import numpy as np

from veildex.errors import FormatMismatchError, InputFileError
from veildex.files.cells import to_subject
from veildex.files.layout import Batch
from veildex.files.moments import to_moment
from veildex.files.records import parse
from veildex.files.table import Table, batch_rows, record_tables
from veildex.templates import TemplateFormat, Templates

FIRST_LINE = re.compile(r'\s*\{\s*"format"\s*:\s*\{')
_encode = json.JSONEncoder().encode  # ASCII only, so the stream's encoding does not matter.


class TemplateWriter:
    """Writes batches whose values are packed templates of `format`. The file is whole after `finish`."""

    def __init__(self, stream: TextIO, format: TemplateFormat) -> None:
        self._stream, self._format, self._count = stream, format, 0
        stream.write(_encode({"format": format.to_dict()}) + "\n")

    def write(self, batch: Batch) -> None:
        if batch.format not in (None, self._format):
            raise FormatMismatchError(f"a file holds one format: {self._format.differences(batch.format)}")
        templates, format_id = Templates(batch.values, self._format, batch.hints), self._format.id
        fields = [[f'"format_id": "{format_id}", "template": "{row.data.hex()}"' for row in templates.bits]]
        if batch.subjects is not None:
            fields.insert(0, [f'"subject": {_encode(text)}, ' if text else "" for text in batch.subjects])
        if batch.hints is not None:
            fields.append([f', "hints": "{row.tobytes().hex()}"' for row in batch.hints])
        for name in ("groups", "attributes", "suspended"):
            if (cells := getattr(batch, name)) is not None:
                fields.append([f', "{name}": {_encode(cell)}' if cell else "" for cell in cells])
        if batch.expires_at is not None:
            fields.append([f', "expires_at": "{at.isoformat()}"' if at else "" for at in batch.expires_at])
        self._stream.write("".join("{" + "".join(parts) + "}\n" for parts in zip(*fields, strict=True)))
        self._count += len(batch)

    def finish(self) -> int:
        """Returns the number of rows."""
        self._stream.write(_encode({"rows": self._count}) + "\n")
        return self._count


def write_templates(stream: TextIO, format: TemplateFormat, batches: Iterable[Batch]) -> int:
    writer = TemplateWriter(stream, format)
    for batch in batches:
        writer.write(batch)
        stream.flush()  # The next batch of live input may be long in coming.
    return writer.finish()


def template_batches(file: str, lines: Iterator[str]) -> Iterator[Batch]:
    records = ((row, parse(file, line.rstrip(), row)) for row, line in enumerate(lines, 1) if line.strip())
    row, first = next(records)
    try:
        format = TemplateFormat.from_dict(first["format"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputFileError(f"{file}, row {row}: this is not a template format ({error})") from None
    for table in record_tables(file, _counted(file, records, format.id), batch_rows(format.row_bytes)):
        yield _batch(table, format)


def _counted(file: str, records: Iterator[tuple[int, Any]], format_id: str) -> Iterator[tuple[int, Any]]:
    for count, (row, record) in enumerate(records):
        if isinstance(record, dict) and record.keys() == {"rows"}:
            if (expected := record["rows"]) != count:
                raise InputFileError(f"{file}, row {row}: expected {expected} templates, received {count}")
            if extra := next(records, None):
                raise InputFileError(f"{file}, row {extra[0]}: expected the end; give each file by itself")
            return
        if not isinstance(record, dict) or record.get("format_id") != format_id or "template" not in record:
            raise InputFileError(f"{file}, row {row}: expected a template with the format_id {format_id}")
        yield row, record
    raise InputFileError(f'{file} is cut short: it does not end with {{"rows": ...}}; write it again')


def _batch(table: Table, format: TemplateFormat) -> Batch:
    def column(name: str, read: Callable[[Any], Any]) -> Any:
        return table.convert(table.names.index(name), read) if name in table.names else None

    def matrix(name: str, width: int) -> Any:
        rows = column(name, lambda cell: _from_hex(cell, width))
        return rows and np.frombuffer(b"".join(rows), np.uint8).reshape(-1, width)

    if ((values := matrix("template", format.row_bytes))[:, -1] & ((1 << -format.bits % 8) - 1)).any():
        raise InputFileError(f"{table.file}, from row {table.rows[0]}: bits are set past bit {format.bits}")
    return Batch(
        values,
        column("subject", lambda cell: "" if cell is None else to_subject(cell)),
        column("groups", lambda cell: _typed(cell, list, "a list of text")),
        column("attributes", lambda cell: _typed(cell, dict, "an object of text")),
        format.bits,
        format,
        matrix("hints", format.symbols),
        column("suspended", lambda cell: _typed(cell, bool, "true or false")) or [False] * len(values),
        Table(table.file, (), table.rows).where,
        expires_at=column("expires_at", to_moment),
    )


def _from_hex(cell: Any, width: int) -> bytes:
    if not isinstance(cell, str) or len(data := bytes.fromhex(cell)) != width:
        raise ValueError(f"expected {width} bytes in hexadecimal")
    return data


def _typed(cell: Any, kind: type, expected: str) -> Any:
    items = cell.values() if isinstance(cell, dict) else cell if isinstance(cell, list) else ()
    if not (cell is None or isinstance(cell, kind)) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"expected {expected}")
    return cell or kind()
