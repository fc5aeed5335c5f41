"""Tell photographs from files of embeddings, and whose each one is. Nothing here decodes them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from veildex.errors import InputFileError
from veildex.files.layout import FilePath
from veildex.files.sources import CLUTTER, IMAGE, PIPE, walk

# What cameras, phones and desktops leave beside photographs.
_COMPANION = re.compile(
    r"icon\r|licen[cs]e(\.txt)?|.*(\.(aae|avi|ini|lnk|mov|mp4|pdf|xmp)|:zone\.identifier)", re.I
)
_SIGNATURE = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|RIFF....WEBP|....ftyp(hei|mif)")


class Listing(NamedTuple):
    """The files under some paths."""

    photographs: dict[Path, Path]  # each with the path that it was found under, or given as
    others: list[Path]  # those that might hold embeddings


def list_photographs(paths: Sequence[FilePath]) -> Listing:
    listing = Listing({}, [])
    for path in paths:
        given = Path(path)
        is_folder = path != PIPE and given.is_dir()
        for file in walk(given) if is_folder else [given]:
            is_clutter = CLUTTER.fullmatch(file.name) or _COMPANION.fullmatch(file.name)
            is_image = IMAGE.fullmatch(file.name) or (not is_folder and _starts_as_image(file))
            if is_image and not (is_folder and is_clutter):
                listing.photographs[file] = given
            elif not is_clutter:
                listing.others.append(file)
    return listing


def _starts_as_image(file: Path) -> bool:
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):  # A pipe can be read only once.
        return False
    with file.open("rb") as stream:
        return bool(_SIGNATURE.match(stream.read(12)))


def subjects_from(photographs: dict[Path, Path]) -> Literal["file", "folder"]:
    """Whether the layout is a file for each person, or a folder for each. Any other is refused."""
    depths = {len(file.relative_to(given).parts) for file, given in photographs.items()}
    if depths == {2} and not _may_be_departments(list(photographs)):
        return "folder"
    if len({folder_of(file) for file in photographs}) == 1 and max(depths) < 2:
        return "file"
    first = next(iter(photographs))
    other = next((file for file in photographs if len(file.parts) != len(first.parts)), None)
    other = other or next((file for file in photographs if file.parent != first.parent), None)
    raise InputFileError(
        f"cannot tell who is in {first}{f' and {other}' if other else ''}: expected one folder that has a "
        "file for each person, or a folder for each; give --subjects-from file or --subjects-from folder"
    )


def _may_be_departments(files: Sequence[Path]) -> bool:
    """sales/ann.jpg and legal/bob.jpg may be, unlike ann/1.jpg, ann/ann.jpg, or photo.jpg in every folder.

    Where a folder has several photographs, their faces show whether it is one person's.
    """
    folders = [folder_of(file).name.casefold() for file in files]
    stems = [file.stem.casefold() for file in files]
    if not 1 < len(files) == len(set(folders)) == len(set(stems)):
        return False
    pairs = zip(folders, stems, strict=True)
    names = sum(folder not in stem and not re.search(r"\d", stem) for folder, stem in pairs)
    return 2 * names > len(files)


def folder_of(file: Path) -> Path:
    return Path(os.path.abspath(file)).parent


def probe_names(files: Sequence[Path]) -> list[str]:
    """Each file's name without its extension, after as much of its path as tells it from the others."""
    shared = os.path.commonpath([folder_of(file) for file in files])
    return [(folder_of(file).relative_to(shared) / file.stem).as_posix() for file in files]
