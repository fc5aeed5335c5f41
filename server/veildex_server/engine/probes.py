"""Check templates as they arrive against a gallery's formats, and turn them into the kernels' arrays."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from veildex.errors import FormatMismatchError, InvalidInputError, TemplateSizeError
from veildex.templates import TemplateFormat, Templates
from veildex_server.engine.values import Packed
from veildex_server.kernels.jit import Bytes, Words
from veildex_server.storage.rows import to_words
from veildex_server.storage.state import Gallery


class Probes(NamedTuple):
    words: Words
    hints: Bytes | None = None


ByCollection = Mapping[int, Probes]  # by the collection's index in the gallery


def count_of(probes: ByCollection) -> int:
    return len(next(iter(probes.values())).words)


def part(probes: ByCollection, first: int, end: int) -> ByCollection:
    return {
        index: Probes(words[first:end], None if hints is None else hints[first:end])
        for index, (words, hints) in probes.items()
    }


def count_in(bits: bytes, format: TemplateFormat) -> int:
    count, rest = divmod(len(bits), format.row_bytes)
    if rest:
        raise TemplateSizeError(
            f"expected {format.row_bytes} bytes for each template of {format.bits} bits, "
            f"received {len(bits):,} in all"
        )
    return count


def words_of(bits: bytes, format: TemplateFormat) -> Words:
    packed = np.frombuffer(bits, np.uint8).reshape(count_in(bits, format), format.row_bytes)
    return to_words(Templates(packed, format).bits if format.bits % 8 else packed)  # That checks the padding.


def _probes_of(packed: Packed, format: TemplateFormat) -> Probes:
    words, hints = words_of(packed.bits, format), packed.hints
    if not hints:
        return Probes(words)
    if len(hints) != len(words) * format.symbols:
        raise InvalidInputError(f"malformed hints: expected {format.symbols} bytes for each probe, or none")
    return Probes(words, np.frombuffer(hints, np.uint8).reshape(len(words), -1))


def unpack(gallery: Gallery, entries: Sequence[Packed]) -> ByCollection:
    """For each live format that has any. Templates of other formats are ignored."""
    probes: dict[int, Probes] = {}
    for packed in entries:
        for index, collection in enumerate(gallery.collections):
            if collection.format.id != packed.format_id:
                continue
            if index in probes:
                raise InvalidInputError(
                    "a query has one entry for each format; join a batch's templates end to end"
                )
            probes[index] = _probes_of(packed, collection.format)
    require_every_format(gallery, probes)
    if len(probes) > 1 and len(probes[0].words) != len(probes[1].words):
        raise InvalidInputError("each format needs as many templates as the other")
    return probes


def require_every_format(gallery: Gallery, probes: ByCollection) -> None:
    """A format that holds somebody and gets no probe would be a silent miss."""
    if len(probes) == len(gallery.collections):
        return
    missing = [
        index for index, each in enumerate(gallery.collections) if each.live_count and index not in probes
    ]
    if gallery.in_renewal and missing:
        raise FormatMismatchError(
            f"gallery {gallery.name!r} is in renewal, and the probe needs a template "
            f"of the {('old', 'new')[missing[0]]} format too; give the client both keys"
        )
    if not probes:
        raise FormatMismatchError(f"the probe does not have the format of gallery {gallery.name!r}")


def require_count(probes: ByCollection, expected: int) -> None:
    if (received := count_of(probes)) != expected:
        raise InvalidInputError(f"expected one probe, received {received:,}")
