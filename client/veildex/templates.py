"""Protected templates, and the format that says which of them can be compared."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from veildex import limits
from veildex.errors import FormatMismatchError, InvalidInputError, TemplateSizeError

_PARAMETERS_MAX = 32
_PARTS_MAX = 8
_CENTER_BYTES_MAX = 8 * limits.DIMENSION_MAX + 64


@dataclass(frozen=True, kw_only=True)
class TemplateFormat:
    """How templates were made. It holds no secret: `key_id` only names the key."""

    scheme: str
    bits: int
    symbol_bits: int = 1
    dimension: int = 0  # of the embeddings; 0 where unknown
    model: str = ""
    key_id: str = ""
    parameters: Mapping[str, int] = field(default_factory=dict, hash=False)
    center: bytes = field(default=b"", repr=False)  # encrypted under the key
    per_subject: bool = False
    parts: tuple["TemplateFormat", ...] = ()  # of a fused template, in order

    def __post_init__(self) -> None:
        for name, low, high in (
            ("bits", limits.TEMPLATE_BITS_MIN, limits.TEMPLATE_BITS_MAX),
            ("symbol_bits", 1, limits.SYMBOL_BITS_MAX),
            ("dimension", 0, limits.DIMENSION_MAX),
        ):
            object.__setattr__(self, name, limits.within(name, getattr(self, name), low, high))
        if self.bits % self.symbol_bits:
            raise InvalidInputError(f"{self.bits} bits do not divide into symbols of {self.symbol_bits} bits")
        limits.within("the bytes of a scheme's name", len(self.scheme.encode()), 1, limits.NAME_BYTES_MAX)
        for text in (self.model, self.key_id, *self.parameters):
            limits.within("the bytes of a name in a format", len(text.encode()), 0, limits.NAME_BYTES_MAX)
        limits.within("the number of a format's parameters", len(self.parameters), 0, _PARAMETERS_MAX)
        limits.within("the number of a format's parts", len(self.parts), 0, _PARTS_MAX)
        limits.within("the bytes of a centre", len(self.center), 0, _CENTER_BYTES_MAX)
        if any(part.parts for part in self.parts):
            raise InvalidInputError("a part of a fused format cannot have parts of its own")

    @classmethod
    def external(cls, name: str, *, bits: int, symbol_bits: int = 1) -> Self:
        """Describe templates made elsewhere. `name` stands for their scheme, model and key together."""
        return cls(scheme="external", model=name, bits=bits, symbol_bits=symbol_bits)

    @property
    def symbols(self) -> int:
        """The number of symbols, which is also the largest distance."""
        return self.bits // self.symbol_bits

    @property
    def row_bytes(self) -> int:
        return (self.bits + 7) // 8

    @cached_property
    def id(self) -> str:
        """A digest of the whole format, which travels with templates in its place."""
        text = json.dumps(self.to_dict(), sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def to_dict(self) -> dict[str, Any]:
        """The format as JSON values."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "parameters": dict(self.parameters),
            "center": self.center.hex(),
            "parts": [part.to_dict() for part in self.parts],
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        parts = tuple(cls.from_dict(part) for part in values["parts"])
        return cls(**{**values, "center": bytes.fromhex(values["center"]), "parts": parts})

    def without_key(self) -> Self:
        """What stays the same when only the key changes."""
        return replace(self, key_id="", center=b"", parts=tuple(part.without_key() for part in self.parts))

    def differences(self, received: "TemplateFormat") -> str:
        """Say in words where `received` departs from this format."""
        ours, theirs = self.to_dict(), received.to_dict()
        found = [
            f"expected {name.replace('key_id', 'key')} {ours[name]!r}, received {theirs[name]!r}"
            for name in ours
            if name not in ("center", "parts") and ours[name] != theirs[name]
        ]
        pairs = enumerate(zip(self.parts, received.parts, strict=False), 1)
        found += [f"in part {number}, {a.differences(b)}" for number, (a, b) in pairs if a != b]
        return "; ".join(found) or "expected another centre or other parts"


class Templates:
    """Templates of one format: `bits` has a row of bytes for each, packed as by `numpy.packbits`.

    A probe's `hints` have a band for each symbol (see `veildex.hints`).
    """

    __slots__ = ("bits", "format", "hints")

    def __init__(
        self, bits: ArrayLike, format: TemplateFormat, hints: NDArray[np.uint8] | None = None
    ) -> None:
        rows = np.frombuffer(bits, np.uint8) if isinstance(bits, bytes) else np.asarray(bits)
        if rows.dtype != np.uint8:
            raise InvalidInputError(
                f"expected templates packed into uint8, received {rows.dtype}; use numpy.packbits"
            )
        self.bits: NDArray[np.uint8] = np.ascontiguousarray(rows if rows.ndim > 1 else rows.reshape(1, -1))
        self.format = format
        self.hints = hints
        if self.bits.shape[1:] != (format.row_bytes,):
            raise TemplateSizeError(
                f"expected rows of {format.row_bytes} bytes for templates of {format.bits} bits, "
                f"received an array of shape {rows.shape}"
            )
        if format.bits % 8 and (spare := self.bits[:, -1] & (0xFF >> format.bits % 8)).any():
            raise TemplateSizeError(
                f"row {np.flatnonzero(spare)[0]} has bits set past bit {format.bits}; "
                "pack templates most significant bit first, and pad with zeros"
            )
        if hints is not None and (hints.dtype != np.uint8 or hints.shape != (len(self.bits), format.symbols)):
            raise InvalidInputError(f"expected hints as {len(self)} rows of {format.symbols} bytes")

    @classmethod
    def concatenate(cls, batches: Sequence["Templates"]) -> Self:
        """Join batches of one format, keeping hints if all have them."""
        format = batches[0].format
        for batch in batches:
            if batch.format != format:
                raise FormatMismatchError(f"cannot join two formats: {format.differences(batch.format)}")
        hints = [batch.hints for batch in batches if batch.hints is not None]
        bits = np.concatenate([batch.bits for batch in batches])
        return cls(bits, format, np.concatenate(hints) if len(hints) == len(batches) else None)

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, rows: int | slice | Sequence[int] | NDArray[Any]) -> "Templates":
        hints = None if self.hints is None else np.atleast_2d(self.hints[rows])
        return Templates(self.bits[rows], self.format, hints)

    def __iter__(self) -> Iterator["Templates"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"<Templates: {len(self)} of {self.format.bits} bits, {self.format.scheme}>"
