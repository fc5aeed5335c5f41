"""A population's mean unit embedding. It is biometric data, so a format carries it encrypted."""

import hashlib
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from veildex.errors import FormatMismatchError, InvalidInputError
from veildex.protection.arithmetic import Rows
from veildex.protection.key import Key

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

_LENGTH_MAX = 0.999  # Below 1, so that no unit embedding is left as zero.


def checked(center: ArrayLike, dimension: int) -> Rows:
    """A read-only float32 copy of a caller's centre."""
    expected = f"expected a centre of {dimension} real numbers"
    try:
        values = np.asarray(center).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise InvalidInputError(f"{expected}, received other values") from None
    if values.shape != (dimension,):
        raise InvalidInputError(f"{expected}, received shape {values.shape}")
    if not length(values) < _LENGTH_MAX:
        raise InvalidInputError(
            f"expected a centre shorter than {_LENGTH_MAX}, received one of length {length(values):.4g}; "
            "scale many people's embeddings to length 1, then take their mean"
        )
    values.flags.writeable = False
    return values


def length(center: Rows) -> float:
    return math.hypot(*center.tolist())


def digest(center: Rows) -> int:
    """31 bits that do not depend on the key, so that a server can tell a new key from a new centre."""
    return int.from_bytes(hashlib.sha256(center.astype("<f4").tobytes()).digest()[:4], "big") >> 1


def encrypt(center: Rows, key: Key) -> bytes:
    """Deterministic, so that the same key and centre always give the same format."""
    return _cipher(key).encrypt(center.astype("<f4").tobytes(), None)


def decrypt(sealed: bytes, key: Key) -> Rows:
    from cryptography.exceptions import InvalidTag

    try:
        return np.frombuffer(_cipher(key).decrypt(sealed, None), "<f4")
    except InvalidTag:
        raise FormatMismatchError(
            "the format's centre does not decrypt under its key, so it was altered; fetch the format again"
        ) from None


def _cipher(key: Key) -> "AESSIV":
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV  # slow to import, and seldom needed

    return AESSIV(key.stream(64, "center"))
