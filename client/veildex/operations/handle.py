"""A handle on a gallery, which keeps up with its live formats to resolve captures and explain mismatches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from veildex import wire
from veildex.calls import Call, Operation, Transport
from veildex.errors import FormatMismatchError, InvalidInputError
from veildex.keyring import Capture
from veildex.results import GalleryInfo
from veildex.templates import TemplateFormat, Templates
from veildex.v1 import gallery_pb2 as pb

T = TypeVar("T")
Probe = Templates | Sequence[Templates] | Capture


class GalleryHandle:
    def __init__(self, transport: Transport, name: str, formats: list[TemplateFormat]) -> None:
        self._transport = transport
        self.name = name
        self._formats = formats  # as last seen

    def __repr__(self) -> str:
        return f"<Gallery {self.name!r}>"


def info(self: GalleryHandle) -> Operation[GalleryInfo]:
    """The gallery's size and settings, as they are now."""
    response = yield Call("GetGallery", wire.build(pb.GetGalleryRequest, gallery=self.name))
    found = wire.info_from(response.info)
    self._formats = found.formats
    return found


def live_formats(self: GalleryHandle) -> Operation[list[TemplateFormat]]:
    """The live formats as they are now: one, or during a renewal the old and then the new."""
    response = yield Call(
        "GetGallery", wire.build(pb.GetGalleryRequest, gallery=self.name, formats_only=True)
    )
    self._formats = wire.info_from(response.info).formats
    return self._formats


def _listed(probe: Probe, formats: Sequence[TemplateFormat]) -> Sequence[Templates]:
    if isinstance(probe, Templates):
        return (probe,)
    if isinstance(probe, Capture):
        return probe.templates(formats)
    if (
        not isinstance(probe, list | tuple)
        or not probe
        or not all(isinstance(each, Templates) for each in probe)
    ):
        raise InvalidInputError(
            f"expected Templates, received {type(probe).__name__}; use a Protector's protect or probe"
        )
    if len({each.format.id for each in probe}) < len(probe):
        raise InvalidInputError(
            "a list holds one Templates for each format; join others with Templates.concatenate"
        )
    if len({len(each) for each in probe}) > 1:
        raise InvalidInputError(
            f"each format needs as many templates, received {[len(each) for each in probe]}"
        )
    return probe


def explained(
    error: FormatMismatchError, live: Sequence[TemplateFormat], sent: Sequence[TemplateFormat]
) -> Exception:
    """The server sees only a format's id, so it is for the client to say what differs."""
    strays = [format for format in sent if format not in live]
    lacking = [format for format in live if format not in sent]
    return (
        FormatMismatchError(f"{error}: {lacking[-1].differences(strays[0])}") if strays and lacking else error
    )


def newest_format(formats: Sequence[TemplateFormat]) -> Sequence[TemplateFormat]:
    return formats[-1:]


def formats_of_newest_model(formats: Sequence[TemplateFormat]) -> Sequence[TemplateFormat]:
    """Those that can be made from the same embeddings as the newest."""
    newest = formats[-1]
    return [each for each in formats if (each.model, each.dimension) == (newest.model, newest.dimension)]


def with_templates(
    self: GalleryHandle,
    probe: Probe,
    attempt: Callable[[Sequence[Templates]], Operation[T]],
    *,
    wanted: Callable[[Sequence[TemplateFormat]], Sequence[TemplateFormat]] | None = None,
) -> Operation[T]:
    """Run `attempt`; again, for a key ring, if the gallery's formats turn out to have changed.

    A key ring protects in the `wanted` ones among the live formats, or else in all.
    """
    while True:
        known = self._formats
        templates: Sequence[Templates] = ()
        try:
            templates = _listed(probe, wanted(known) if wanted else known)
            return (yield from attempt(templates))
        except FormatMismatchError as error:
            live = yield from live_formats(self)
            if live == known or not isinstance(probe, Capture):
                raise explained(error, live, [each.format for each in templates]) from None
