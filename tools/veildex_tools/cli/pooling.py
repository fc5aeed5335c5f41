"""`--pool`: make one row of all the rows of each subject."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from veildex import Protector
from veildex.errors import DifferentPeopleError, InputFileError
from veildex.files import Batch
from veildex.files.table import batch_rows, chunks
from veildex.names import normal
from veildex.protection import center as centers
from veildex.protection.arithmetic import Vectors
from veildex.protection.embeddings import unit_rows
from veildex.protection.pooling import pool
from veildex_tools.cli.output import counted, say
from veildex_tools.cli.reading import located
from veildex_tools.cli.unusable import Unusable


class _Frame(NamedTuple):
    batch: Batch
    row: int

    @property
    def place(self) -> str:
        return self.batch.where(self.row)


class _Person(NamedTuple):
    subject: str
    frames: list[_Frame]
    embedding: Vectors


def pooled(batches: Iterable[Batch], protector: Protector | None, unusable: Unusable) -> Iterator[Batch]:
    """Rows with no subject are one person's. Any offset is the `protector`'s, or is measured here."""
    frames_by_subject = _gather(batches)
    if protector:
        center = protector.center
    else:
        firsts = [frames[0] for frames in frames_by_subject.values()][: centers.PEOPLE_ENOUGH]
        center = centers.measure(unit_rows(_embeddings(firsts), None, 0)).center
    people, problems = [], []
    for subject, frames in frames_by_subject.items():
        embeddings = _embeddings(frames)
        try:
            direction = pool(embeddings, center=center)
        except DifferentPeopleError as error:
            others = f"the other frames of {subject!r}" if subject else "the other frames"
            problems.append(f"{frames[error.row or 0].place}: plainly not the same person as {others}")
            continue
        length = np.linalg.norm(embeddings, axis=1).mean()  # --euclidean-distance goes by it.
        people.append(_Person(subject, frames, direction * length))
    unusable.report(problems, len(frames_by_subject), "pool")
    say(f"Pooled {counted(sum(len(each.frames) for each in people), 'frame')} into {len(people):,}.")
    return map(_batch, chunks(people, batch_rows(len(people[0].embedding))))


def _gather(batches: Iterable[Batch]) -> dict[str, list[_Frame]]:
    frames: dict[str, list[_Frame]] = {}
    for batch in batches:
        if batch.bits:
            raise InputFileError(f"{batch.where(0)}: --pool takes embeddings or photographs, not templates")
        with located(batch):
            unit_rows(batch.values, None, 0)  # Names an unusable row by its place in the file.
        for row, subject in enumerate(batch.subjects or [""] * len(batch)):
            frames.setdefault(normal(subject), []).append(_Frame(batch, row))
    if "" in frames and len(frames) > 1:
        raise InputFileError(f"{frames[''][0].place}: --pool expected a subject, as other rows have one")
    return frames


def _embeddings(frames: list[_Frame]) -> Vectors:
    return np.array([batch.values[row] for batch, row in frames])


def _batch(people: list[_Person]) -> Batch:
    def details(name: str, join: Any) -> list[Any] | None:
        if all(getattr(batch, name) is None for each in people for batch, _ in each.frames):
            return None
        return [join(_cells(each, name), each) for each in people]

    places, first = [each.frames[0].place for each in people], people[0].frames[0].batch
    return Batch(
        np.array([each.embedding for each in people]),
        [each.subject for each in people] if people[0].subject else None,
        details("groups", lambda cells, _: list(dict.fromkeys(chain(*cells)))),
        details("attributes", lambda cells, _: dict(chain(*(cell.items() for cell in cells)))),
        expires_at=details("expires_at", _only_expiry),
        where=places.__getitem__,
        subjects_source=first.subjects_source,
        model=first.model,
    )


def _cells(person: _Person, name: str) -> list[Any]:
    """Those that are not empty."""
    columns = ((getattr(batch, name), row) for batch, row in person.frames)
    return [column[row] for column, row in columns if column and column[row]]


def _only_expiry(moments: list[Any], person: _Person) -> Any:
    if len(set(moments)) > 1:
        raise InputFileError(
            f"{person.frames[0].place}: the rows of {person.subject!r} differ in their expiry"
        )
    return moments[0] if moments else None
