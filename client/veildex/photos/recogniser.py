"""Align a face as ArcFace does, and run the recogniser on it."""

from pathlib import Path

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray

from veildex.errors import FaceModelError
from veildex.photos.picture import Picture
from veildex.photos.sources import Recipe

_SIDE = 112
# Where the five landmarks belong, as x + iy.
_LANDMARKS = np.array(
    [38.2946 + 51.6963j, 73.5318 + 51.5014j, 56.0252 + 71.7366j, 41.5493 + 92.3655j, 70.7299 + 92.2041j]
)


class Recogniser:
    def __init__(self, path: Path, recipe: Recipe) -> None:
        self._recipe = recipe
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Callers run a photograph on each core.
        options.log_severity_level = 3  # errors only
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            self._input = self._session.get_inputs()[0].name
            self.dimension = len(self._run(np.zeros((_SIDE, _SIDE, 3), np.uint8)))
        except Exception as error:  # ONNX Runtime's errors share no base.
            raise FaceModelError(
                f"expected {path} to be an ONNX model that takes 1 x 3 x {_SIDE} x {_SIDE} floats: {error}"
            ) from error

    def embed(self, picture: Picture, landmarks: NDArray[np.complex128]) -> NDArray[np.float32]:
        embedding = self._run(_aligned(picture, landmarks))
        return embedding / np.linalg.norm(embedding)

    def _run(self, face: cv2.typing.MatLike) -> NDArray[np.float32]:
        planes = face.transpose(2, 0, 1)[:: 1 if self._recipe.channels == "rgb" else -1]
        values = (planes.astype(np.float32, order="C") - self._recipe.mean) / self._recipe.std
        return np.asarray(self._session.run(None, {self._input: values[None]})[0], np.float32).ravel()


def _aligned(picture: Picture, landmarks: NDArray[np.complex128]) -> cv2.typing.MatLike:
    """The least-squares turn, scale and shift, which in complex numbers is a straight-line fit."""
    spread = landmarks - landmarks.mean()
    turn = complex(np.vdot(spread, _LANDMARKS) / np.vdot(spread, spread))
    return picture.view(turn, complex(_LANDMARKS.mean() - turn * landmarks.mean()), (_SIDE, _SIDE))
