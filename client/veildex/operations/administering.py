"""Operations on the whole data folder."""

import os
from collections.abc import Callable
from typing import Protocol, TypeVar

from veildex import wire
from veildex.calls import Call, Handle, Operation, Transport, new_request_id
from veildex.output import private_file
from veildex.templates import TemplateFormat
from veildex.v1 import gallery_pb2 as pb

G = TypeVar("G", covariant=True)


class ClientHandle(Protocol[G]):
    _transport: Transport

    @property
    def _gallery(self) -> Callable[[Transport, str, list[TemplateFormat]], G]: ...


def create_gallery(
    self: ClientHandle[G],
    name: str,
    format: TemplateFormat,
    *,
    threshold: int | None = None,
    pattern_bits: int = 4,
    tree: bool = False,
    request_id: str | None = None,
) -> Operation[G]:
    """Make an empty gallery for templates of `format`. `threshold` is the largest distance that matches."""
    settings = {
        "threshold": threshold,
        "pattern_bits": pattern_bits,
        "tree": tree,
        "request_id": request_id or new_request_id(),
    }
    request = wire.build(
        pb.CreateGalleryRequest, gallery=name, format=wire.format_message(format), **settings
    )
    info = (yield Call("CreateGallery", request)).info
    return self._gallery(self._transport, info.name, [format])


def gallery(self: ClientHandle[G], name: str) -> Operation[G]:
    """An existing gallery."""
    info = (yield Call("GetGallery", wire.build(pb.GetGalleryRequest, gallery=name, formats_only=True))).info
    return self._gallery(self._transport, info.name, wire.info_from(info).formats)


def galleries(self: Handle) -> Operation[list[str]]:
    """The galleries' names, sorted."""
    return list((yield Call("ListGalleries", pb.ListGalleriesRequest())).names)


def drop_gallery(self: Handle, name: str, *, request_id: str | None = None) -> Operation[None]:
    """Delete a gallery with all its subjects."""
    request = wire.build(pb.DropGalleryRequest, gallery=name, request_id=request_id or new_request_id())
    yield Call("DropGallery", request)


def purge(self: Handle) -> Operation[None]:
    """Erase from the disk, now, all that has been deleted, replaced or renewed."""
    yield Call("Purge", pb.PurgeRequest(), lengthy=True)


def compact(self: Handle) -> Operation[None]:
    """Finish, now, the merging, tree building and recalibration that go on in the background."""
    yield Call("Compact", pb.CompactRequest(), lengthy=True)


def check(self: Handle) -> Operation[list[str]]:
    """Verify every checksum and invariant. Returns what is damaged: nothing, if all is well."""
    return list((yield Call("Check", pb.CheckRequest(), lengthy=True)).problems)


def backup(
    self: Handle, path: str | os.PathLike[str], *, overwrite: bool = False, skip_damaged: bool = False
) -> Operation[list[str]]:
    """Write every gallery, as it was at one moment, to a file on this machine for `veildex.restore`.

    A damaged gallery fails the backup, or with `skip_damaged` is left out. Returns those left out.
    """

    def sink(response: pb.BackupResponse) -> None:
        missing.extend(response.missing)
        file.write(response.data)

    missing: list[str] = []
    with private_file(path, overwrite=overwrite) as file:
        yield Call("Backup", wire.build(pb.BackupRequest, skip_damaged=skip_damaged), sink, lengthy=True)
    return missing
