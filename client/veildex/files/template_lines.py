"""Our own file of templates, in JSON Lines.

    {"format": {...}}
    {"subject": "007", "format_id": "...", "template": "hex", "hints": "hex", "groups": [], ...}
    {"rows": 1}

The last line is written only once every row is, so a file or pipe that was cut short is refused.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from veildex.errors import FormatMismatchError, InputFileError, TemplateSizeError
from veildex.files.cells import to_subject
from veildex.files.documents import parse
from veildex.files.layout import Batch
from veildex.files.table import Table, batch_rows, chunks
from veildex.templates import TemplateFormat, Templates

FIRST_LINE = re.compile(r'\s*\{\s*"format"\s*:\s*\{')
_encode = json.JSONEncoder().encode  # ASCII only, so the stream's encoding does not matter.


class TemplateWriter:
    """Writes batches whose values are packed templates of `format`. The file is whole after `finish`."""

    def __init__(self, stream: TextIO, format: TemplateFormat) -> None:
        self._stream, self._format, self._count = stream, format, 0
        stream.write(_encode({"format": format.to_dict()}) + "\n")

    def write(self, batch: Batch) -> None:
        format = self._format
        if batch.format not in (None, format):
            raise FormatMismatchError(f"a file holds one format: {format.differences(batch.format)}")
        templates = Templates(batch.values, format, batch.hints)
        fields = [[f'"format_id": "{format.id}", "template": "{row.data.hex()}"' for row in templates.bits]]
        if batch.subjects is not None:
            fields.insert(0, [f'"subject": {_encode(text)}, ' if text else "" for text in batch.subjects])
        if batch.hints is not None:
            fields.append([f', "hints": "{row.tobytes().hex()}"' for row in batch.hints])
        for name in ("groups", "attributes", "suspended"):
            if (cells := getattr(batch, name)) is not None:
                fields.append([f', "{name}": {_encode(cell)}' if cell else "" for cell in cells])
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
    for chunk in chunks(_counted(file, records, format), batch_rows(format.row_bytes)):
        yield _batch(file, chunk, format)


def _counted(
    file: str, records: Iterator[tuple[int, Any]], format: TemplateFormat
) -> Iterator[tuple[int, Any]]:
    for count, (row, record) in enumerate(records):
        if isinstance(record, dict) and record.keys() == {"rows"}:
            if record["rows"] != count:
                raise InputFileError(
                    f"{file}, row {row}: expected {record['rows']} templates, received {count}"
                )
            if extra := next(records, None):
                raise InputFileError(f"{file}, row {extra[0]}: expected the end; give each file by itself")
            return
        if not isinstance(record, dict) or record.get("format_id") != format.id:
            raise InputFileError(f"{file}, row {row}: expected a template with the format_id {format.id}")
        yield row, record
    raise InputFileError(f'{file} is cut short: it does not end with {{"rows": ...}}; write it again')


def _batch(file: str, chunk: list[tuple[int, Any]], format: TemplateFormat) -> Batch:
    names = ["template", "hints", "subject", "groups", "attributes", "suspended"]
    rows = [row for row, _ in chunk]
    table = Table(file, names, rows, [[record.get(name) for _, record in chunk] for name in names])

    def present(name: str) -> bool:
        return any(cell is not None for cell in table.column(names.index(name)))

    def unhex(name: str, width: int) -> NDArray[np.uint8]:
        def read(cell: Any) -> bytes:
            if not isinstance(cell, str) or len(data := bytes.fromhex(cell)) != width:
                raise ValueError(f"expected {width} bytes in hexadecimal")
            return data

        return np.frombuffer(b"".join(table.convert(names.index(name), read)), np.uint8).reshape(-1, width)

    def typed(name: str, kind: type, expected: str) -> list[Any] | None:
        def read(cell: Any) -> Any:
            cell = kind() if cell is None else cell
            items = cell.values() if isinstance(cell, dict) else cell if isinstance(cell, list) else ()
            if not isinstance(cell, kind) or not all(isinstance(item, str) for item in items):
                raise ValueError(f"expected {expected}")
            return cell

        return table.convert(names.index(name), read) if present(name) else None

    try:
        templates = Templates(unhex("template", format.row_bytes), format)
    except TemplateSizeError:
        raise InputFileError(f"{file}, from row {rows[0]}: bits are set past bit {format.bits}") from None
    subjects = table.convert(2, lambda cell: "" if cell is None else to_subject(cell))
    return Batch(
        templates.bits,
        subjects if present("subject") else None,
        typed("groups", list, "a list of text"),
        typed("attributes", dict, "an object of text"),
        format.bits,
        format,
        unhex("hints", format.symbols) if present("hints") else None,
        typed("suspended", bool, "true or false") or [False] * len(rows),
        Table(file, (), rows).where,
    )
