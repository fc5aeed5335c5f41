"""Find the faces in a picture with YuNet, which sees those from about 10 to 300 pixels wide."""

import threading
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from veildex.errors import FaceModelError
from veildex.photos.picture import Picture

_SCORE_MIN = 0.7
_OVERVIEW_PIXELS = 640
_CLOSE_UP_PIXELS = 128


class Detection(NamedTuple):
    """In the photograph's own pixels."""

    box: NDArray[np.float32]  # left, top, width, height
    landmarks: NDArray[np.float32]  # x and y of the eyes, the nose and the corners of the mouth
    score: float


class Detector:
    def __init__(self, path: Path) -> None:
        self._weights = np.fromfile(path, np.uint8)
        self._local = threading.local()  # OpenCV's detector has state, so each thread gets its own.
        try:
            self._run(np.zeros((64, 64, 3), np.uint8))
        except cv2.error as error:
            raise FaceModelError(f"expected {path} to be a YuNet face detector in ONNX") from error

    def detect(self, picture: Picture) -> list[Detection]:
        """The largest first."""
        found = self._look(picture, _OVERVIEW_PIXELS, 0) or self._look(picture, _CLOSE_UP_PIXELS, 64)
        return sorted(found, key=lambda face: -face.box[2] * face.box[3])

    def _look(self, picture: Picture, longer_side: int, margin: int) -> list[Detection]:
        image = picture.at_least(longer_side)
        scale = min(1, longer_side / max(image.size))
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        pixels = cv2.cvtColor(np.asarray(image), cv2.COLOR_RGB2BGR)
        rows = self._run(cv2.copyMakeBorder(pixels, margin, margin, margin, margin, cv2.BORDER_CONSTANT))
        enlargement = picture.longer_side / max(image.size)
        return [
            Detection(
                np.append(row[:2] - margin, row[2:4]) * enlargement,
                (row[4:14].reshape(5, 2) - margin) * enlargement,
                float(row[14]),
            )
            for row in rows
        ]

    def _run(self, pixels: cv2.typing.MatLike) -> list[NDArray[np.float32]]:
        if not hasattr(self._local, "network"):
            self._local.network = cv2.FaceDetectorYN.create(
                "onnx", self._weights, np.empty(0, np.uint8), (64, 64), _SCORE_MIN
            )
        self._local.network.setInputSize(pixels.shape[1::-1])
        _, rows = self._local.network.detect(pixels)
        return [] if rows is None else list(rows)
