"""Decode a photograph to upright RGB, within the limits, and no larger than it is needed."""

import io
import math
import os
from typing import Any

import cv2
import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import Image, ImageOps

from veildex import limits
from veildex.errors import InvalidInputError, PhotographError

Photograph = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[Any]

_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF")

pillow_heif.register_heif_opener()


class Picture:
    """`longer_side` is in the photograph's own pixels, however small it has been decoded."""

    def __init__(self, photograph: Photograph) -> None:
        self._data = b""
        self._image: Image.Image | None = None
        if isinstance(photograph, np.ndarray):
            self._image = _from_array(photograph)
            self.longer_side = max(self._image.size)
        else:
            self._data = _bytes_of(photograph)
            self.longer_side = max(_open(self._data).size)

    def at_least(self, scale: float) -> Image.Image:
        """The whole picture at that scale or more, up to 1. A JPEG decodes faster at a smaller scale."""
        scale = min(1, scale)
        if self._image is None or max(self._image.size) < scale * self.longer_side:
            self._image = _decode(self._data, scale)
        return self._image

    def view(self, turn: complex, shift: complex, size: tuple[int, int]) -> cv2.typing.MatLike:
        """RGB pixels of that width and height, in which the point x + iy is at turn * (x + iy) + shift."""
        image = self.at_least(abs(turn))
        turn *= self.longer_side / max(image.size)
        corners = (np.array([0, size[0], size[1] * 1j, complex(*size)]) - shift) / turn
        left, top = math.floor(corners.real.min()), math.floor(corners.imag.min())
        box = _inside(image, left, top, math.ceil(corners.real.max()), math.ceil(corners.imag.max()))
        factor = max(1, int(1 / abs(turn)))  # Warping skips pixels, so they are averaged down first.
        pixels = np.asarray(image.reduce(factor, box))
        shift += turn * complex(*box[:2])
        turn *= factor
        shift += (turn - 1) * (0.5 + 0.5j)  # OpenCV counts from the centre of the first pixel.
        matrix = np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])
        return cv2.warpAffine(pixels, matrix, size)


def _inside(image: Image.Image, left: int, top: int, right: int, bottom: int) -> tuple[int, int, int, int]:
    """The part of a box that is in the image, and at least a pixel."""
    left, top = min(max(left, 0), image.width - 1), min(max(top, 0), image.height - 1)
    return left, top, min(max(right, left + 1), image.width), min(max(bottom, top + 1), image.height)


def _bytes_of(photograph: object) -> bytes:
    if isinstance(photograph, str | os.PathLike):
        try:
            with open(photograph, "rb") as file:
                _check_bytes(os.fstat(file.fileno()).st_size)
                photograph = file.read(limits.PHOTOGRAPH_BYTES_MAX + 1)  # A pipe has no size.
        except OSError as error:
            raise PhotographError(f"cannot be read: {error.strerror}", "unreadable") from None
    if not isinstance(photograph, bytes | bytearray | memoryview):
        raise InvalidInputError(
            f"expected a photograph as a path, bytes or an RGB array, received {type(photograph).__name__}"
        )
    _check_bytes(len(photograph))
    return bytes(photograph)


def _from_array(pixels: NDArray[Any]) -> Image.Image:
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise InvalidInputError(
            "expected an RGB array of uint8 with the shape (height, width, 3), "
            f"received {pixels.dtype} with the shape {pixels.shape}"
        )
    if pixels.size > 3 * limits.PHOTOGRAPH_PIXELS_MAX:
        raise _too_many_pixels()
    return Image.fromarray(pixels)


def _open(data: bytes) -> Image.Image:
    """Reads the header alone."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise _too_many_pixels() from None
    except Exception:  # Pillow's decoders raise errors of many classes.
        raise PhotographError("not a JPEG, PNG, WebP or HEIC image", "unreadable") from None
    if image.width * image.height > limits.PHOTOGRAPH_PIXELS_MAX:
        raise _too_many_pixels()
    return image


def _decode(data: bytes, scale: float) -> Image.Image:
    image = _open(data)
    try:
        image.draft(None, (int(image.width * scale) + 1, int(image.height * scale) + 1))
        ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)
    except Exception as error:
        raise PhotographError(f"the image is damaged: {str(error).strip()}", "unreadable") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # What a transparent pixel hides is no part of the picture.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_bytes(count: int) -> None:
    if count > limits.PHOTOGRAPH_BYTES_MAX:
        raise PhotographError(
            f"larger than the limit of {limits.PHOTOGRAPH_BYTES_MAX >> 20} MiB; save it as a smaller JPEG",
            "too_large",
        )


def _too_many_pixels() -> PhotographError:
    return PhotographError(
        f"larger than the limit of {limits.PHOTOGRAPH_PIXELS_MAX:,} pixels; scale it down", "too_large"
    )
