"""Join one subject's templates of several characteristics into one template."""

from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from veildex.errors import InvalidInputError
from veildex.protection.arithmetic import chunks
from veildex.protection.scheme import BATCH_VALUES
from veildex.templates import TemplateFormat, Templates


@overload
def fuse(first: Templates, /, *others: Templates) -> Templates: ...
@overload
def fuse(first: TemplateFormat, /, *others: TemplateFormat) -> TemplateFormat: ...
def fuse(*parts: Any) -> Templates | TemplateFormat:
    """Join templates row by row, so that their distances add up; or give the format that would result."""
    kinds = {type(part) for part in parts}
    if len(parts) < 2 or kinds not in ({Templates}, {TemplateFormat}):
        received = ", ".join(type(part).__name__ for part in parts) or "nothing"
        raise InvalidInputError(f"expected two or more Templates, or as many formats, received {received}")
    if kinds == {TemplateFormat}:
        return _fused_format(parts)
    format = _fused_format(tuple(part.format for part in parts))
    counts = [len(part) for part in parts]
    if len(set(counts)) > 1:
        raise InvalidInputError(f"expected as many templates in each part, received {counts}")
    bits = np.empty((counts[0], format.row_bytes), np.uint8)
    for chunk in chunks(len(bits), format.bits, BATCH_VALUES):
        widened = [_unpack(part[chunk], format.symbol_bits) for part in parts]
        bits[chunk] = np.packbits(np.hstack(widened), axis=1)
    return Templates(bits, format)


def _fused_format(formats: tuple[TemplateFormat, ...]) -> TemplateFormat:
    symbol_bits = max(format.symbol_bits for format in formats)
    return TemplateFormat(
        scheme="fused",
        bits=symbol_bits * sum(format.symbols for format in formats),
        symbol_bits=symbol_bits,
        per_subject=any(format.per_subject for format in formats),
        parts=tuple(part for format in formats for part in format.parts or (format,)),
    )


def _unpack(templates: Templates, symbol_bits: int) -> NDArray[np.uint8]:
    """A byte for each bit, with zeros before each symbol to make it `symbol_bits` wide."""
    format = templates.format
    bits = np.unpackbits(templates.bits, axis=1, count=format.bits).reshape(
        len(templates), format.symbols, -1
    )
    return np.pad(bits, ((0, 0), (0, 0), (symbol_bits - format.symbol_bits, 0))).reshape(len(templates), -1)
