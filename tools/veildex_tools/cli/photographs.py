"""Turn the photographs on a command line into rows, each with its subject or its name as a probe."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from veildex import Face, FaceModel
from veildex.errors import DifferentPeopleError, InputFileError, PhotographError
from veildex.files import Batch, Layout
from veildex.files.photographs import folder_of, probe_names, subjects_from
from veildex.photos.model import Choice
from veildex.protection import center as centers
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import unit_rows
from veildex.protection.pooling import ONE_PERSON_COSINE_MIN, pool
from veildex_tools.cli.output import progress, say
from veildex_tools.cli.unusable import Unusable

_THREADS_MAX = 16  # Each may hold a decoded photograph of some hundred megabytes.
_SURELY_ONE_PERSON_COSINE = 0.5


def read(
    photographs: dict[Path, Path], layout: Layout, model: FaceModel, faces: Choice, unusable: Unusable
) -> Batch:
    """All are read before any is used, so that every unusable one is named at once."""
    files, naming = list(photographs), _naming(photographs, layout)
    if naming:
        names = [file.stem if naming == "file" else folder_of(file).name for file in files]
    else:
        names = probe_names(files)
    embeddings, subjects, places, problems = [], [], [], []
    for file, name, found in zip(files, names, _faces_in(files, model, faces), strict=True):
        if isinstance(found, str):
            problems.append(found)
            continue
        if naming and re.search("[\udc80-\udcff]", name):  # how Python keeps bytes that it cannot decode
            problems.append(f"{file}: the subject's name is not UTF-8 text; rename it")
            continue
        for face in found:
            embeddings.append(face.embedding)
            subjects.append(name)
            places.append(f"{file}, the face at {face.box}" if len(found) > 1 else str(file))
    unusable.report(problems, len(files), "photograph")
    batch = Batch(
        np.array(embeddings),
        subjects,
        where=places.__getitem__,
        subjects_source=f"the {naming or 'file'}s' names",
        model=model.id,
    )
    if naming and not layout.subjects_from:
        (_check_files if naming == "file" else _check_folders)(batch)
    return batch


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

    cv2.setNumThreads(1)  # Its own threads would compete with ours.
    executor = ThreadPoolExecutor(min(cv2.getNumberOfCPUs(), _THREADS_MAX))
    try:
        with progress("Finding faces", len(files), "photographs") as advance:
            for found in executor.map(attempt, files):
                yield found
                advance(1)
    finally:
        executor.shutdown(cancel_futures=True)


def _check_folders(batch: Batch) -> None:
    """In sales/ann.jpg and sales/bob.jpg the folder is no person, which only the faces show."""
    people = _rows_by_subject(batch)
    center = centers.measure(batch.values[rows[0]] for rows in people.values()).center
    several, mixed = [rows for rows in people.values() if len(rows) > 1], []
    for rows in several:
        try:
            pool(batch.values[rows], center=center)
        except DifferentPeopleError as error:
            mixed.append((rows, batch.where(rows[error.row or 0])))
    for rows, odd in mixed:
        is_crowd = len(rows) > 3 and _mean_cosine(batch.values[rows], center) < ONE_PERSON_COSINE_MIN
        if is_crowd or 2 * len(mixed) >= len(several):
            raise InputFileError(
                f"cannot tell who is in {odd}: its folder has photographs of different people; give "
                "--subjects-from file if each file is named after its person, or else --subjects-from folder"
            )
    for _, odd in mixed:
        say(f"Check {odd}: it does not look like the rest of its folder.")


def _check_files(batch: Batch) -> None:
    """In ann/1.jpg and ann/2.jpg, or ann_1.jpg and ann_2.jpg, the files are not two people."""
    series = defaultdict(list)
    for subject, rows in _rows_by_subject(batch).items():
        series[re.sub(r"[\W\d_]", "", subject)].append(rows[0])
    for rows in series.values():
        if len(rows) > 1 and _mean_cosine(batch.values[rows], None) > _SURELY_ONE_PERSON_COSINE:
            raise InputFileError(
                f"{batch.where(rows[0])} and {batch.where(rows[1])} look like one person, but their names "
                "would make two subjects; put each person's photographs in a folder and give "
                "--subjects-from folder, or else give --subjects-from file"
            )


def _rows_by_subject(batch: Batch) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, subject in enumerate(batch.subjects or ()):
        rows[subject].append(row)
    return rows


def _mean_cosine(embeddings: Vectors, center: Vectors | None) -> float:
    return centers.measure(unit_rows(embeddings, center, 0)).shared
