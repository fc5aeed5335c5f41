"""`FaceModel`: which faces a photograph has, and their embeddings."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from numpy.typing import NDArray

from veildex import limits
from veildex.errors import FaceModelError, FormatMismatchError, InvalidInputError, PhotographError
from veildex.photos import sources
from veildex.templates import TemplateFormat

if TYPE_CHECKING:
    from veildex.photos.picture import Photograph

Choice = Literal["one", "largest", "all"]


@dataclass(frozen=True, eq=False)
class Face:
    box: tuple[int, int, int, int]  # left, top, width and height, in pixels of the upright photograph
    score: float  # the detector's confidence, up to 1
    embedding: NDArray[np.float32] = field(repr=False)  # of length 1


class FaceModel:
    """A face detector and a recogniser. Get one from `load`. Threads may share it.

    `id` is the model's name and checksum, to give a `Protector` as its `model`.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str]) -> None:
        try:  # Here, since they take long to import.
            from veildex.photos.detector import Detector
            from veildex.photos.recogniser import Recogniser
        except ImportError as error:
            raise FaceModelError(
                f"reading photographs needs {error.name}; run: pip install 'veildex[photos]'"
            ) from error
        files = sources.find(name_or_folder)
        self._detector = Detector(files.detector)
        self._recogniser = Recogniser(files.recogniser, files.recipe)
        self.id = files.recipe.id
        self.dimension = self._recogniser.dimension

    @classmethod
    def load(cls, name_or_folder: str | os.PathLike[str] | None = None) -> Self:
        """`sface` (the default) or `auraface`, which are downloaded once, or the model in a folder."""
        return cls(sources.DEFAULT_NAME if name_or_folder is None else name_or_folder)

    @classmethod
    def for_format(cls, format: TemplateFormat) -> Self:
        """The named model that one of `gallery.formats` records."""
        return cls(sources.name_of(format.model))

    def check(self, format: TemplateFormat) -> None:
        """Refuse a format that does not record this model, since distances would mean nothing."""
        if format.model != self.id:
            expected = f"the face model {format.model!r}" if format.model else "an unnamed model's embeddings"
            raise FormatMismatchError(
                f"the gallery expected {expected}, received photographs for {self.id!r}; "
                "use the model that it was enrolled with, or renew it"
            )

    def embed(
        self, photograph: "Photograph", *, faces: Literal["one", "largest"] = "one"
    ) -> NDArray[np.float32]:
        """The embedding of the only face, or of the largest, in a path, bytes or an RGB array."""
        if faces not in ("one", "largest"):
            raise InvalidInputError(f"expected faces to be 'one' or 'largest', received {faces!r}")
        return self.choose(photograph, faces)[0].embedding

    def faces(self, photograph: "Photograph") -> list[Face]:
        """Every face that is large enough to trust, the largest first. There may be none."""
        try:
            return self.choose(photograph, "all")
        except PhotographError as error:
            if error.cause in ("no_face", "small_face"):
                return []
            raise

    def choose(self, photograph: "Photograph", faces: Choice, *, faces_max: int | None = None) -> list[Face]:
        """At least one face, or a `PhotographError` that says why not and names the file.

        More than `faces_max` are refused before any is embedded, which takes most of the time.
        """
        try:
            return self._choose(photograph, faces, faces_max)
        except PhotographError as error:
            if isinstance(photograph, str | os.PathLike):
                error.args = (f"{os.fspath(photograph)}: {error}",)
            raise

    def _choose(self, photograph: "Photograph", faces: Choice, faces_max: int | None) -> list[Face]:
        from veildex.photos.picture import Picture

        picture = Picture(photograph)
        found = self._detector.detect(picture)
        if not found:
            raise PhotographError("no face was found", "no_face")
        if faces == "one" and len(found) > 1:
            raise PhotographError(
                f"expected one face, found {len(found)}; crop it, or choose the largest", "several_faces"
            )
        chosen = found if faces == "all" else found[:1]
        usable = [face for face in chosen if face.width >= limits.FACE_PIXELS_MIN]
        if not usable:
            raise PhotographError(
                f"the face is too small to trust: {int(found[0].width)} pixels wide, "
                f"where {limits.FACE_PIXELS_MIN} are needed",
                "small_face",
            )
        if faces_max is not None and len(usable) > faces_max:
            raise PhotographError(
                f"expected at most {faces_max} faces, found {len(usable):,}; send it in parts", "too_large"
            )
        return [
            Face(face.box, face.score, self._recogniser.embed(picture, face.landmarks)) for face in usable
        ]

    def __repr__(self) -> str:
        return f"<FaceModel: {self.id}, {self.dimension} dimensions>"
