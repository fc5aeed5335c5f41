"""Hold several keys, and protect with whichever a gallery has live, so that a renewal locks no door."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from veildex.errors import FormatMismatchError
from veildex.protection import Key, Protector
from veildex.templates import TemplateFormat, Templates


class KeyRing:
    """Pass `ring.probe(x)` or `ring.protect(x)` wherever a gallery takes templates.

    The scheme and its settings are read from the gallery. A scheme of your own works once its class is
    defined. The embeddings must suit every live format, so a renewal that changes the face
    model needs a list of templates instead.

    A ring that has a key makes no unprotected templates, whatever a server says, unless given their
    `Protector`.
    """

    def __init__(self, *keys: Key | Protector) -> None:
        self._keys = {key.id: key for key in keys if isinstance(key, Key)}
        self._protectors = {each.format.id: each for each in keys if isinstance(each, Protector)}
        self._given = set(self._protectors)
        self._has_key = bool(self._keys) or any(each.format.key_id for each in self._protectors.values())

    def _would_expose(self, format: TemplateFormat) -> bool:
        return not format.key_id and format.dimension > 0 and self._has_key and format.id not in self._given

    def protector(self, format: TemplateFormat) -> Protector | None:
        """None if the ring lacks that format's key."""
        if format.id not in self._protectors and (format.key_id in self._keys or not format.key_id):
            self._protectors[format.id] = Protector.for_format(self._keys.get(format.key_id), format)
        return self._protectors.get(format.id)

    def protect(self, embeddings: ArrayLike, *, secret: Any = None) -> "Capture":
        return Capture(self, embeddings, secret, hinted=False)

    def probe(self, embeddings: ArrayLike, *, secret: Any = None) -> "Capture":
        return Capture(self, embeddings, secret, hinted=True)


@dataclass(frozen=True, repr=False, eq=False)
class Capture:
    """Embeddings that are protected, on this machine, once the gallery's formats are known."""

    ring: KeyRing
    embeddings: ArrayLike
    secret: Any
    hinted: bool

    def templates(self, formats: Sequence[TemplateFormat]) -> list[Templates]:
        """In each of the formats whose key the ring has."""
        formats = [format for format in formats if not self.ring._would_expose(format)]
        if not formats:
            raise FormatMismatchError(
                "a key was given, but the gallery takes unprotected templates (from a scheme with no key); "
                "if that is meant, give no key"
            )
        protectors = [protector for format in formats if (protector := self.ring.protector(format))]
        if not protectors:
            wanted = " or ".join(format.key_id for format in formats)
            raise FormatMismatchError(f"the gallery needs the key {wanted}, which was not given")
        if len({(each.format.model, each.format.dimension) for each in protectors}) > 1:
            raise FormatMismatchError(
                "the gallery is being renewed to another face model, so one embedding cannot serve both "
                "formats; protect each model's embedding, and pass the list"
            )
        return [
            (each.probe if self.hinted else each.protect)(self.embeddings, secret=self.secret)
            for each in protectors
        ]
