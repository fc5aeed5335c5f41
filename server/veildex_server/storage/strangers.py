"""The file of strangers' templates that a calibration may keep, to measure again as the gallery grows."""

from dataclasses import dataclass
from pathlib import Path

from veildex.templates import TemplateFormat
from veildex_server.kernels.jit import Words
from veildex_server.storage import bundle, disk
from veildex_server.storage.damage import require


@dataclass(frozen=True, eq=False)
class Strangers:
    number: int  # names the file
    size_bytes: int
    checksum: int
    words: Words

    @property
    def file_name(self) -> str:
        return file_name(self.number)


def file_name(number: int) -> str:
    return f"{number:010d}.strangers"


def words_in(stored: bundle.Bundle, format: TemplateFormat) -> Words:
    """Call it under `damage.naming`."""
    require(len(stored.sections["templates"]))
    return stored.sections["templates"].reshape(-1, -(-format.bits // 64))


def write(folder: Path, number: int, words: Words, format: TemplateFormat) -> Strangers:
    """The file is synced, and its folder is still to be."""
    with disk.new_file(folder / file_name(number)) as file:
        bundle.write(file, {"format_id": format.id}, {"templates": words})
        file.flush()
        return read(folder, number, format)


def read(folder: Path, number: int, format: TemplateFormat) -> Strangers:
    stored = bundle.read(memoryview((folder / file_name(number)).read_bytes()))
    return Strangers(number, stored.size, stored.checksum, words_in(stored, format))
