"""Find the faces in a picture with YuNet, which is at its best on upright ones about 100 pixels wide.

Points are complex numbers, x + iy, so that to multiply is to turn and scale.
"""

import threading
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from veildex.errors import FaceModelError
from veildex.photos.picture import Picture

_SCORE_MIN = 0.7
_SCORE_TO_TURN = 0.88
_SCORE_ONLY_IF_UPRIGHT = 0.91
_TURNS = (1, 1j, -1j, -1)
_OVERVIEW_PIXELS = 640
_DETAILED_PIXELS = 1600
_CLOSE_UP_PIXELS = 192  # with the face as half its width
_WELL_SEEN_PIXELS = (48, 256)
_creating = threading.Lock()


class Detection(NamedTuple):
    """In the photograph's own pixels."""

    centre: complex
    extent: complex  # of the box: its width + i * its height
    landmarks: NDArray[np.complex128]  # the eyes, the nose and the corners of the mouth
    score: float

    @property
    def width(self) -> float:
        """From ear to ear, even if the face lies on its side."""
        return min(self.extent.real, self.extent.imag)

    @property
    def box(self) -> tuple[int, int, int, int]:
        corner = self.centre - self.extent / 2
        return round(corner.real), round(corner.imag), round(self.extent.real), round(self.extent.imag)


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
        scale = min(1, _OVERVIEW_PIXELS / picture.longer_side)
        found = self._overview(picture, scale)
        upright = self._upright(picture, scale, found)
        if upright != 1:
            found = self._overview(picture, scale * upright)
        if not found and scale < 1:
            scale = min(1, _DETAILED_PIXELS / picture.longer_side)
            found = self._overview(picture, scale)
        least, most = _WELL_SEEN_PIXELS
        for index, face in enumerate(found):
            if face.width * scale > most or (face.width * scale < least and scale < 1):
                found[index] = self._close_up(picture, face, upright) or face
        return sorted(found, key=lambda face: -face.extent.real * face.extent.imag)

    def _upright(self, picture: Picture, scale: float, found: list[Detection]) -> complex:
        """The turn that sets the picture upright, in case it has lost its rotation tag.

        YuNet finds turned faces too, less surely, but their landmarks and so their embeddings are wrong.
        """
        if any(face.score >= _SCORE_ONLY_IF_UPRIGHT for face in found):
            return 1
        found = found or [face for turn in _TURNS[1:] for face in self._overview(picture, scale * turn)]
        if not found:
            return 1
        clearest = max(found, key=lambda face: face.score)
        scores = {turn: face.score for turn in _TURNS if (face := self._close_up(picture, clearest, turn))}
        best = max(scores, key=scores.__getitem__, default=1)
        return best if scores.get(best, 0) >= _SCORE_TO_TURN else 1

    def _overview(self, picture: Picture, turn: complex) -> list[Detection]:
        image = picture.at_least(abs(turn))
        extent = complex(*image.size) * picture.longer_side / max(image.size)
        return self._look(picture, extent / 2, turn, _unsigned(extent * turn))

    def _close_up(self, picture: Picture, face: Detection, turn: complex) -> Detection | None:
        """The same face again, at the size that gives the best landmarks."""
        scale = _CLOSE_UP_PIXELS / 2 / face.width
        again = self._look(picture, face.centre, scale * turn, _CLOSE_UP_PIXELS * (1 + 1j))
        return next((each for each in again if abs(each.centre - face.centre) < face.width / 3), None)

    def _look(self, picture: Picture, centre: complex, turn: complex, size: complex) -> list[Detection]:
        shift = size / 2 - turn * centre
        pixels = picture.view(turn, shift, (max(1, round(size.real)), max(1, round(size.imag))))
        found = []
        for row in self._run(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)):
            points = row[:14].astype(np.float64).view(np.complex128)
            middle, extent = complex(points[0] + points[1] / 2 - shift) / turn, complex(points[1]) / turn
            found.append(Detection(middle, _unsigned(extent), (points[2:] - shift) / turn, float(row[14])))
        return found

    def _run(self, pixels: cv2.typing.MatLike) -> list[NDArray[np.float32]]:
        if not hasattr(self._local, "network"):
            self._local.network = self._create()
        self._local.network.setInputSize(pixels.shape[1::-1])
        _, rows = self._local.network.detect(pixels)
        return [] if rows is None else list(rows)

    def _create(self) -> cv2.FaceDetectorYN:
        """OpenCV 5 warns each time about a setting that we do not make."""
        with _creating:
            level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
            try:
                return cv2.FaceDetectorYN.create(
                    "onnx", self._weights, np.empty(0, np.uint8), (64, 64), _SCORE_MIN
                )
            finally:
                cv2.utils.logging.setLogLevel(level)


def _unsigned(extent: complex) -> complex:
    return complex(abs(extent.real), abs(extent.imag))
