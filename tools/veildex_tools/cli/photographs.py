"""Turn the photographs on a command line into rows, each with its subject or its name as a probe."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np

from veildex import Face, FaceModel
from veildex.errors import DifferentPeopleError, InputFileError, PhotographError
from veildex.files import Batch, Layout
from veildex.files.photographs import folder_of, probe_names, subjects_from
from veildex.names import normal
from veildex.photos.model import Choice
from veildex.photos.process import prepare_for_photographs
from veildex.protection import center as centers
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import unit_rows
from veildex.protection.pooling import ONE_PERSON_COSINE_MIN, pool
from veildex_tools.cli.output import progress, say
from veildex_tools.cli.unusable import Unusable

_THREADS_MAX = 16  # Each may hold a decoded photograph of some hundred megabytes.
_SURELY_ONE_PERSON_COSINE = 0.5


class _Row(NamedTuple):
    subject: str
    embedding: Vectors
    place: str
    named_after: Path


def read(
    photographs: dict[Path, Path],
    layout: Layout,
    model: FaceModel,
    faces: Choice,
    unusable: Unusable,
    *,
    to_enrol: bool,
) -> Batch:
    """All are read before any is used, so that every unusable one is named at once.

    If they are `to_enrol` as they are, so is every subject who would get another person's face.
    """
    files, naming = list(photographs), _naming(photographs, layout)
    if naming:
        names = [file.stem if naming == "file" else folder_of(file).name for file in files]
    else:
        names = probe_names(files)
    rows, problems = list[_Row](), []
    for file, name, found in zip(files, names, _faces_in(files, model, faces), strict=True):
        if isinstance(found, str):
            problems.append(found)
            continue
        if naming and re.search("[\udc80-\udcff]", name):  # how Python keeps bytes that it cannot decode
            problems.append(f"{file}: the subject's name is not UTF-8 text; rename it")
            continue
        for face in found:
            place = f"{file}, the face at {face.box}" if len(found) > 1 else str(file)
            rows.append(_Row(name, face.embedding, place, folder_of(file) if naming == "folder" else file))
    unusable.report(problems, len(files), "photograph")
    if naming and not layout.probes:
        rows = _of_one_person_each(rows, None if layout.subjects_from else naming, unusable, to_enrol)
    return Batch(
        _embeddings(rows),
        [row.subject for row in rows],
        where=[row.place for row in rows].__getitem__,
        subjects_source=f"the {naming or 'file'}s' names",
        model=model.id,
    )


def _naming(photographs: dict[Path, Path], layout: Layout) -> str | None:
    """What subjects are named after: `file`, `folder`, or for probes nothing."""
    choices = ("labels_required", "probes", "skip_export_checks", "subjects_from")
    unused = replace(Layout(), **{name: getattr(layout, name) for name in choices}) != layout
    if unused or layout.subjects_from == "keys":
        raise click.UsageError(
            "photographs are named after their files or folders, and take no option for labels, columns or "
            "templates but --subjects-from file or folder"
        )
    return layout.subjects_from or (None if layout.probes else subjects_from(photographs))


def _faces_in(files: Sequence[Path], model: FaceModel, faces: Choice) -> Iterator[list[Face] | str]:
    """Each file's faces, or what is wrong with it."""
    import cv2

    def attempt(file: Path) -> list[Face] | str:
        try:
            return model.choose(file, faces)
        except PhotographError as error:
            return str(error) + (" with --faces largest" if error.cause == "several_faces" else "")

    prepare_for_photographs()
    executor = ThreadPoolExecutor(min(cv2.getNumberOfCPUs(), _THREADS_MAX))
    try:
        with progress("Finding faces", len(files), "photographs") as advance:
            for found in executor.map(attempt, files):
                yield found
                advance(1)
    finally:
        executor.shutdown(cancel_futures=True)


def _of_one_person_each(
    rows: list[_Row], guessed: str | None, unusable: Unusable, to_enrol: bool
) -> list[_Row]:
    """`guessed` is what the subjects are named after, unless the operator said."""
    people = defaultdict(list)
    for row in rows:
        people[normal(row.subject)].append(row)
    center = centers.measure(own[0].embedding for own in people.values()).center
    odd_rows = {subject: odd for subject, own in people.items() if (odd := _odd_one(own, center))}
    if guessed == "file":
        _check_files(people)
    elif guessed == "folder":
        _check_folders(people, odd_rows, center)
    problems = {}
    for subject, odd in odd_rows.items():
        namesake = next((row for row in people[subject] if row.named_after != odd.named_after), None)
        if to_enrol and namesake:
            problems[subject] = (
                f"{odd.place} and {namesake.place} look like two people, but would both be {subject!r}; "
                "rename or remove one"
            )
        elif to_enrol and guessed:
            problems[subject] = (
                f"{odd.place}: it does not look like the rest of its folder; remove it, or if it is the "
                "same person give --subjects-from folder"
            )
        else:
            say(f"Check {odd.place}: it does not look like the other photographs of {subject!r}.")
    unusable.report(list(problems.values()), len(people), "subject")
    return [row for row in rows if normal(row.subject) not in problems]


def _odd_one(rows: list[_Row], center: Vectors | None) -> _Row | None:
    try:
        pool(_embeddings(rows), center=center)
    except DifferentPeopleError as error:
        return rows[error.row or 0]
    return None


def _check_folders(people: dict[str, list[_Row]], odd_rows: dict[str, _Row], center: Vectors | None) -> None:
    """In sales/ann.jpg and sales/bob.jpg the folder is no person, which only the faces show."""
    several = sum(len(rows) > 1 for rows in people.values())
    for subject, odd in odd_rows.items():
        is_crowd = len(people[subject]) > 3 and _mean_cosine(people[subject], center) < ONE_PERSON_COSINE_MIN
        if is_crowd or 2 * len(odd_rows) >= several:
            raise InputFileError(
                f"cannot tell who is in {odd.place}: the photographs of {subject!r} are of different people; "
                "give --subjects-from file if each file is named after its person, or else "
                "--subjects-from folder"
            )


def _check_files(people: dict[str, list[_Row]]) -> None:
    """In ann/1.jpg and ann/2.jpg, or ann_1.jpg and ann_2.jpg, the files are not two people."""
    series = defaultdict(list)
    for subject, rows in people.items():
        series[re.sub(r"[\W\d_]", "", subject)].append(rows[0])
    for rows in series.values():
        if len(rows) > 1 and _mean_cosine(rows, None) > _SURELY_ONE_PERSON_COSINE:
            raise InputFileError(
                f"{rows[0].place} and {rows[1].place} look like one person, but their names "
                "would make two subjects; put each person's photographs in a folder and give "
                "--subjects-from folder, or else give --subjects-from file"
            )


def _embeddings(rows: list[_Row]) -> Vectors:
    return np.array([row.embedding for row in rows])


def _mean_cosine(rows: list[_Row], center: Vectors | None) -> float:
    return centers.measure(unit_rows(_embeddings(rows), center, 0)).shared
