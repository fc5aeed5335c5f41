"""Decode a photograph to upright RGB, within the limits, and no larger than it is needed."""

import io
import os
from typing import Any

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

    def at_least(self, longer_side: float) -> Image.Image:
        """The whole picture at that size or more, if it has it. A JPEG decodes faster at a smaller size."""
        if self._image is None or max(self._image.size) < min(longer_side, self.longer_side):
            self._image = _decode(self._data, min(1, longer_side / self.longer_side))
        return self._image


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
