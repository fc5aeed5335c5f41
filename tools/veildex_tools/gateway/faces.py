"""From a request's photograph or embedding to a capture, which the client protects for the gallery."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from fastapi import HTTPException

from veildex import FaceModel, KeyRing, TemplateFormat, Templates
from veildex.errors import FormatMismatchError
from veildex.keyring import Capture
from veildex.photos.model import Choice
from veildex.photos.process import prepare_for_photographs
from veildex_server.rpc.capacity import Slots
from veildex_tools.gateway import bodies, shapes
from veildex_tools.gateway.bodies import Body
from veildex_tools.gateway.callers import Caller

_FACES_MAX = 100  # in one photograph. A picture of thousands would hold a thread for minutes.


@dataclass(frozen=True, repr=False, eq=False)
class Faces(Capture):
    """A capture that knows its model. A plain one would follow a renewal to any of the same dimension."""

    model: str | None  # None if the caller did not say
    boxes: Sequence[Sequence[int]] = ()  # if they are from a photograph

    def templates(self, formats: Sequence[TemplateFormat]) -> list[Templates]:
        if len({(each.model, each.dimension) for each in formats}) > 1:
            raise FormatMismatchError(
                "the gallery is being renewed to another face model; the gateway can search it once that ends"
            )
        for format in formats:
            self._require_suited(format)
        return super().templates(formats)

    def _require_suited(self, format: TemplateFormat) -> None:
        if not _takes_one_face(format):
            raise FormatMismatchError(
                "the gateway cannot make this gallery's templates, which are made elsewhere, are fused, "
                "or need each subject's secret"
            )
        if self.model not in (None, format.model):
            raise FormatMismatchError(
                f"the gallery expected the model {format.model!r}, received {self.model!r}"
            )
        if (dimension := np.shape(self.embeddings)[-1]) != format.dimension:
            raise FormatMismatchError(
                f"the gallery expected an embedding of {format.dimension} dimensions, received {dimension}; "
                "use the model that it was enrolled with"
            )


def _takes_one_face(format: TemplateFormat) -> bool:
    return format.scheme != "external" and not format.parts and not format.per_subject


def _prepared(model: FaceModel) -> FaceModel:
    prepare_for_photographs()  # Only a model shows that the extra for them is installed.
    return model


class FaceModels:
    """Those that the operator gave, or else the named ones that galleries record. Threads may share it."""

    def __init__(self, names_or_folders: Sequence[str]) -> None:
        self._given = [_prepared(FaceModel.load(each)) for each in names_or_folders]
        self._by_id = {model.id: model for model in self._given}
        self._loading = threading.Lock()

    def for_format(self, format: TemplateFormat) -> FaceModel:
        if format.model not in self._by_id:
            if self._given:
                self._given[0].check(format)  # It raises.
            with self._loading:
                if format.model not in self._by_id:
                    self._by_id[format.model] = _prepared(FaceModel.for_format(format))
        return self._by_id[format.model]


class FaceReader:
    """An embedding in a small body is read at once. All else takes one of a few slots, and a thread."""

    def __init__(self, ring: KeyRing, models: FaceModels, pool: ThreadPoolExecutor, slots: int) -> None:
        self.slots = Slots("photographs", slots)
        self._ring, self._models, self._pool = ring, models, pool

    async def read(self, caller: Caller, body: Body, choice: Choice, *, hinted: bool = False) -> Faces:
        is_json = body.media_type == bodies.JSON
        if not (is_json or body.media_type.startswith(("image/", "application/octet-stream"))):
            raise HTTPException(415, f"expected a Content-Type such as image/jpeg, or {bodies.JSON}")
        if caller.fresh_formats:  # A format's protector takes long to build, the first time.
            await asyncio.to_thread(self._build_protectors, caller.fresh_formats)
        if is_json and await body.ends_within(bodies.SMALL_BYTES_MAX):
            face = body.parse(shapes.Face)
            if face.embedding:
                return self._from_embedding(face, hinted)

        # The token may have been revoked since it was last checked.
        formats = caller.fresh_formats or await caller.gallery.formats()
        self.slots.take(caller.token_hash)
        try:
            await body.read(bodies.BYTES_MAX)
            return await asyncio.wrap_future(self._pool.submit(self._decode, body, formats, choice, hinted))
        finally:
            self.slots.give_back(caller.token_hash)

    def _build_protectors(self, formats: Sequence[TemplateFormat]) -> None:
        for format in filter(_takes_one_face, formats):
            if protector := self._ring.protector(format):
                protector.warm_up()

    def _from_embedding(self, face: shapes.Face, hinted: bool) -> Faces:
        return Faces(self._ring, np.array(face.embedding), secret=None, hinted=hinted, model=face.model)

    def _decode(self, body: Body, formats: Sequence[TemplateFormat], choice: Choice, hinted: bool) -> Faces:
        photograph: bytes | bytearray = body.data
        if body.media_type == bodies.JSON:
            face = body.parse(shapes.Face)
            if face.photograph is None:
                return self._from_embedding(face, hinted)
            photograph = face.photograph
        self._build_protectors(formats)
        model = self._models.for_format(formats[-1])
        found = model.choose(photograph, choice, faces_max=_FACES_MAX)
        embeddings = np.array([face.embedding for face in found])
        boxes = [face.box for face in found]
        return Faces(self._ring, embeddings, secret=None, hinted=hinted, model=model.id, boxes=boxes)
