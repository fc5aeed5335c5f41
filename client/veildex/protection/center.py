"""A population's mean unit embedding. It is biometric data, so a format carries it encrypted."""

import hashlib
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from veildex.errors import FormatMismatchError, InvalidInputError
from veildex.protection.arithmetic import Vectors
from veildex.protection.key import Key

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

_LENGTH_MAX = 0.999  # Below 1, so that no unit embedding is left as zero.
PEOPLE_MIN = 10
PEOPLE_ENOUGH = 2000
_MANY_PEOPLE = 100
# Bounds on the mean cosine between different people, which is about 0.01 for a model with no offset.
# A few people may share some by chance, or be one family.
_SHARED_MIN, _SHARED_MIN_AMONG_FEW, _SHARED_MAX = 0.1, 0.3, 0.99
_SHARED_UNSAFE, _PEOPLE_TO_SUSPECT = 0.75, 3


class Offset(NamedTuple):
    """What some people's embeddings have in common."""

    people: int
    shared: float  # the mean cosine similarity between two of them
    center: Vectors | None  # if it is worth removing, and they are enough to measure it

    def require_centred(self, remedy: str) -> None:
        """Refuse an offset that is plain to see, among too few people to remove it."""
        if (
            self.center is None
            and self.people >= _PEOPLE_TO_SUSPECT
            and _SHARED_UNSAFE < self.shared < _SHARED_MAX
        ):
            raise InvalidInputError(
                f"different subjects have a cosine similarity of {self.shared:.2f}, so the embeddings share "
                f"an offset that would let strangers in. Removing it takes {PEOPLE_MIN} people or more, "
                f"received {self.people}; give more, or {remedy}"
            )


def measure(units: Iterable[Vectors]) -> Offset:
    """From one unit embedding of each of several people."""
    rows = list(units)
    count = len(rows)
    if count < 2:
        return Offset(count, 0.0, None)
    mean = np.asarray(np.mean(rows, axis=0, dtype=np.float64))
    squared_length = float(mean @ mean)
    shared = (count * squared_length - 1) / (count - 1)  # leaves out each one's cosine with itself
    least = _SHARED_MIN if count >= _MANY_PEOPLE else _SHARED_MIN_AMONG_FEW
    if count < PEOPLE_MIN or not least < shared < _SHARED_MAX:
        return Offset(count, shared, None)
    if count < _MANY_PEOPLE:
        # `Protector.threshold` reads the offset from the centre's length. The mean of a few is partly
        # themselves, and uncertain, so it is shortened until that reading errs on the tight side.
        error = 2 * float(np.std(np.array(rows) @ mean)) / math.sqrt(count)
        mean *= math.sqrt(max(shared**2 / squared_length - 2 * error, 0) / squared_length)
    return Offset(count, shared, mean.astype(np.float32))


def checked(center: ArrayLike, dimension: int) -> Vectors:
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


def length(center: Vectors) -> float:
    return math.hypot(*center.tolist())


def restore(centred: Vectors, center: Vectors) -> Vectors:
    """Undo centring: for each row, the unit vector that lies in its direction as seen from the centre."""
    directions = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    along = directions @ center
    distances = np.sqrt(along**2 + 1 - length(center) ** 2) - along
    restored: Vectors = center + distances[:, None] * directions
    return restored


def digest(center: Vectors) -> int:
    """31 bits that do not depend on the key, so that a server can tell a new key from a new centre."""
    return int.from_bytes(hashlib.sha256(center.astype("<f4").tobytes()).digest()[:4], "big") >> 1


def encrypt(center: Vectors, key: Key) -> bytes:
    """Deterministic, so that the same key and centre always give the same format."""
    return _cipher(key).encrypt(center.astype("<f4").tobytes(), None)


def decrypt(sealed: bytes, key: Key) -> Vectors:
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
