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
) -> Operation[G]:
    """Make an empty gallery for templates of `format`. `threshold` is the largest distance that matches."""
    settings = {
        "threshold": threshold,
        "pattern_bits": pattern_bits,
        "tree": tree,
        "request_id": new_request_id(),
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


def drop_gallery(self: Handle, name: str) -> Operation[None]:
    """Delete a gallery with all its subjects."""
    yield Call("DropGallery", wire.build(pb.DropGalleryRequest, gallery=name, request_id=new_request_id()))


def purge(self: Handle) -> Operation[None]:
    """Erase from the disk, now, all that has been deleted, replaced or renewed."""
    yield Call("Purge", pb.PurgeRequest(), lengthy=True)


def compact(self: Handle) -> Operation[None]:
    """Finish, now, the merging and tree building that would otherwise go on in the background."""
    yield Call("Compact", pb.CompactRequest(), lengthy=True)


def check(self: Handle) -> Operation[list[str]]:
    """Verify every checksum and invariant. Returns what is damaged: nothing, if all is well."""
    return list((yield Call("Check", pb.CheckRequest(), lengthy=True)).problems)


def backup(self: Handle, path: str | os.PathLike[str], *, overwrite: bool = False) -> Operation[None]:
    """Write every gallery, as it was at one moment, to a file on this machine for `veildex.restore`."""
    with private_file(path, overwrite=overwrite) as file:
        yield Call("Backup", pb.BackupRequest(), lambda response: file.write(response.data), lengthy=True)
