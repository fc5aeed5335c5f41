"""Make users' files for the reader's tests."""

import csv
import io
from pathlib import Path


def delimited(rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def write(content, name="input"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def saved(save, *args, **options):
    save(stream := io.BytesIO(), *args, **options)
    return stream.getvalue()
