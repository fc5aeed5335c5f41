"""Find a face model's files, in a folder or by name on the Hugging Face hub, and give the model its id."""

import hashlib
import math
import os
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from veildex.errors import FaceModelError

DEFAULT_NAME = "sface"
_CHECKSUM_MARK = "@sha256:"
_NAME_BYTES_MAX = 64
_FOLDER = "a folder with detector.onnx, recogniser.onnx and model.toml"


class HubFile(NamedTuple):
    repository: str
    name: str
    sha256: str


@dataclass(frozen=True)
class Recipe:
    """All that decides a model's embeddings. The recogniser takes (pixel - mean) / std."""

    name: str
    detector_sha256: str
    recogniser_sha256: str
    channels: str
    mean: float
    std: float

    @cached_property
    def id(self) -> str:
        """Galleries store this, so it must never change for the same files."""
        parts = (self.detector_sha256, self.recogniser_sha256, self.channels, self.mean, self.std)
        checksum = hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()
        return f"{self.name}{_CHECKSUM_MARK}{checksum[:32]}"


class NamedModel(NamedTuple):
    detector: HubFile
    recogniser: HubFile
    mean: float
    std: float


class ModelFiles(NamedTuple):
    recipe: Recipe
    detector: Path
    recogniser: Path


_YUNET = HubFile(
    "opencv/face_detection_yunet",
    "face_detection_yunet_2023mar.onnx",
    "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
)
_SFACE = HubFile(
    "opencv/face_recognition_sface",
    "face_recognition_sface_2021dec.onnx",
    "0ba9fbfa01b5270c96627c4ef784da859931e02f04419c829e83484087c34e79",
)
_AURAFACE = HubFile(
    "fal/AuraFace-v1", "glintr100.onnx", "a7933ea5330113b01c9b60351d8f4c33003f145d8470ac5f0e52ee2effe25c60"
)
NAMED = {
    "sface": NamedModel(_YUNET, _SFACE, mean=0.0, std=1.0),
    "auraface": NamedModel(_YUNET, _AURAFACE, mean=127.5, std=127.5),
}


def find(name_or_folder: str | os.PathLike[str]) -> ModelFiles:
    if isinstance(name_or_folder, str) and name_or_folder in NAMED:
        model = NAMED[name_or_folder]
        return ModelFiles(_recipe_of(name_or_folder), _fetch(model.detector), _fetch(model.recogniser))
    if not os.path.isdir(name_or_folder):
        raise FaceModelError(
            f"expected one of the face models {', '.join(NAMED)}, or {_FOLDER}, "
            f"received {os.fspath(name_or_folder)!r}"
        )
    return _from_folder(Path(name_or_folder))


def name_of(model_id: str) -> str:
    """The named model that has this id."""
    for name in NAMED:
        if _recipe_of(name).id == model_id:
            return name
    if _CHECKSUM_MARK in model_id:
        raise FaceModelError(
            f"the gallery's face model, {model_id}, came from a folder; give that folder as --face-model"
        )
    model = repr(model_id) if model_id else "an unnamed model"
    raise FaceModelError(
        f"the gallery was enrolled from the embeddings of {model}, and not from photographs; "
        "give embeddings of that model, or `veildex renew` it from photographs with --face-model"
    )


def _recipe_of(name: str) -> Recipe:
    model = NAMED[name]
    return Recipe(name, model.detector.sha256, model.recogniser.sha256, "rgb", model.mean, model.std)


def _fetch(file: HubFile) -> Path:
    """The hub is asked only for a file that is not in its cache."""
    import huggingface_hub

    try:
        path = huggingface_hub.try_to_load_from_cache(file.repository, file.name)
        if not isinstance(path, str):
            path = huggingface_hub.hf_hub_download(file.repository, file.name)
        received = _sha256(Path(path))
    except Exception as error:  # The hub's errors share no base with those of its HTTP library.
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise FaceModelError(
            f"cannot download {file.name} from {file.repository} on the Hugging Face hub ({cause}); "
            f"check the connection, or fetch the model elsewhere and give --face-model {_FOLDER}"
        ) from error
    if received != file.sha256:
        raise FaceModelError(
            f"expected {file.name} to have the SHA-256 {file.sha256}, received {received}; "
            f"delete {path} and the file that it links to, and try again"
        )
    return Path(path)


def _from_folder(folder: Path) -> ModelFiles:
    detector, recogniser = folder / "detector.onnx", folder / "recogniser.onnx"
    description = folder / "model.toml"
    try:
        checksums = _sha256(detector), _sha256(recogniser)
        settings = tomllib.loads(description.read_text("utf-8-sig"))
    except OSError as error:
        raise FaceModelError(f"expected {_FOLDER}; {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise FaceModelError(f"{description} is not valid TOML: {error}") from None
    match settings:
        case {
            "name": str(name),
            "channels": "rgb" | "bgr" as channels,
            "mean": int(mean) | float(mean),
            "std": int(std) | float(std),
        } if 0 < len(name.encode()) <= _NAME_BYTES_MAX and math.isfinite(mean) and 0 < std < math.inf:
            recipe = Recipe(name, *checksums, channels, float(mean), float(std))
            return ModelFiles(recipe, detector, recogniser)
    raise FaceModelError(
        f'expected {description} to have a name of up to {_NAME_BYTES_MAX} bytes, channels ("rgb" or "bgr"), '
        "a number for mean, and a positive number for std"
    )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
