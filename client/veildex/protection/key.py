"""The 256-bit key, its file, and the byte streams from which every keyed choice is drawn."""

import hashlib
import hmac
import os
import re
import secrets
import unicodedata
from pathlib import Path
from typing import Self

from veildex.errors import AlreadyExistsError, InvalidInputError, KeyFileError, StorageError
from veildex.output import KEY_FILE_PREFIX, private_file

_KEY_BYTES = 32
_FILE_BYTES_MAX = 1024


class Key:
    """The secret behind a gallery's templates. It stays on the client."""

    __slots__ = ("_material",)

    def __init__(self, material: bytes) -> None:
        """Wrap 32 random bytes, such as those from a secrets manager."""
        if not isinstance(material, bytes) or len(material) != _KEY_BYTES:
            received = f"{len(material)} bytes" if isinstance(material, bytes) else type(material).__name__
            raise InvalidInputError(
                f"expected a key of {_KEY_BYTES} bytes, received {received}; use Key.generate() or Key.load()"
            )
        self._material = material

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(_KEY_BYTES))

    @property
    def id(self) -> str:
        """A public name for the key, from which the key cannot be found."""
        return self.stream(8, "id").hex()

    def derive(self, name: str) -> "Key":
        """An independent key for each name, so that one file serves galleries that cannot be linked."""
        if not isinstance(name, str) or not name:
            raise InvalidInputError("expected a name to derive a key for, as text that is not empty")
        return Key(self.stream(_KEY_BYTES, "derive", name))

    def stream(self, size_bytes: int, *labels: "str | bytes | int | Key") -> bytes:
        """Pseudorandom bytes that depend on the key and the labels alone, on every machine and for ever."""
        state = hashlib.shake_256(b"veildex-1" + self._material)
        for label in labels:
            if isinstance(label, Key):
                label = label._material
            elif not isinstance(label, bytes):
                label = unicodedata.normalize("NFC", str(label)).encode(errors="surrogatepass")
            state.update(len(label).to_bytes(4, "little") + label)
        return state.digest(size_bytes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new file that only its owner can read. It appears whole or not at all."""
        try:
            with private_file(path) as file:
                file.write(f"{KEY_FILE_PREFIX}:{self._material.hex()}:{self.id}\n".encode())
        except AlreadyExistsError:
            raise KeyFileError(
                f"{path} already exists, and a key is never overwritten; choose another path"
            ) from None
        except (InvalidInputError, StorageError) as error:
            raise KeyFileError(str(error)) from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
                prefix, _, body = file.read(_FILE_BYTES_MAX).strip().lower().partition(":")
        except OSError as error:
            raise KeyFileError(f"cannot read the key file {path}: {error.strerror}") from None
        if prefix != KEY_FILE_PREFIX:
            if re.fullmatch(r"veildex-key-\d+", prefix):
                raise KeyFileError(f"expected a key file of version 1, but {path} is not; upgrade veildex")
            raise KeyFileError(
                f"expected {path} to start with '{KEY_FILE_PREFIX}:'; `veildex key new FILE` makes a key file"
            )
        parts = re.fullmatch(r"([0-9a-f]{64}):([0-9a-f]{16})", body)
        if not parts or (key := cls(bytes.fromhex(parts[1]))).id != parts[2]:
            raise KeyFileError(f"the key in {path} is cut short or mistyped; restore the file from a copy")
        return key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and hmac.compare_digest(self._material, other._material)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return "<Key: hidden>"
