"""The calls on a whole data folder: its galleries, its upkeep, its tokens and its cluster."""

from __future__ import annotations  # So that `help` shows types by their short names.

import os
from collections.abc import Iterable
from typing import Self

from veildex import moments, wire
from veildex.aio.draining import drain
from veildex.aio.gallery import Gallery
from veildex.calls import AsyncTransport, Call, new_request_id
from veildex.errors import InvalidInputError
from veildex.output import private_file
from veildex.results import Member, TokenInfo
from veildex.templates import TemplateFormat
from veildex.v1 import cluster_pb2, token_pb2
from veildex.v1 import gallery_pb2 as pb


class Client:
    """The galleries and tokens of one data folder. Get one from `connect`, or from `veildex.open`."""

    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def close(self) -> None:
        """Disconnect. An embedded store first erases what has been deleted."""
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    # Galleries

    async def create_gallery(
        self,
        name: str,
        format: TemplateFormat,
        *,
        threshold: int | None = None,
        pattern_bits: int = 4,
        tree: bool = False,
        request_id: str | None = None,
    ) -> Gallery:
        """Make an empty gallery for templates of `format`.

        `threshold` is the largest distance that matches. `pattern_bits` is the length of the patterns that
        name the bins, and `tree` keeps the index that the strategy "tree" needs.
        """
        request = wire.build(
            pb.CreateGalleryRequest,
            gallery=name,
            format=wire.format_message(format),
            threshold=threshold,
            pattern_bits=pattern_bits,
            tree=tree,
            request_id=request_id or new_request_id(),
        )
        response = await self._transport.call(Call("CreateGallery", request))
        return Gallery(self._transport, response.info.name, [format])

    async def gallery(self, name: str) -> Gallery:
        """An existing gallery."""
        request = wire.build(pb.GetGalleryRequest, gallery=name, formats_only=True)
        response = await self._transport.call(Call("GetGallery", request))
        return Gallery(self._transport, response.info.name, wire.info_from(response.info).formats)

    async def galleries(self) -> list[str]:
        """The galleries' names, sorted."""
        response = await self._transport.call(Call("ListGalleries", pb.ListGalleriesRequest()))
        return list(response.names)

    async def drop_gallery(self, name: str, *, request_id: str | None = None) -> None:
        """Delete a gallery with all its subjects."""
        request = wire.build(pb.DropGalleryRequest, gallery=name, request_id=request_id or new_request_id())
        await self._transport.call(Call("DropGallery", request))

    # Upkeep

    async def purge(self) -> None:
        """Erase from the disk, now, all that has been deleted, replaced or renewed."""
        await self._transport.call(Call("Purge", pb.PurgeRequest(), lengthy=True))

    async def compact(self) -> None:
        """Finish, now, the merging, tree building and recalibration that go on in the background."""
        await self._transport.call(Call("Compact", pb.CompactRequest(), lengthy=True))

    async def check(self) -> list[str]:
        """Verify every checksum and invariant. Returns what is damaged: nothing, if all is well."""
        response = await self._transport.call(Call("Check", pb.CheckRequest(), lengthy=True))
        return list(response.problems)

    async def backup(
        self, path: str | os.PathLike[str], *, overwrite: bool = False, skip_damaged: bool = False
    ) -> list[str]:
        """Write every gallery, as it was at one moment, to a file on this machine for `veildex.restore`.

        A damaged gallery fails the backup, or with `skip_damaged` is left out. Returns those left out.
        """
        request = wire.build(pb.BackupRequest, skip_damaged=skip_damaged)
        missing: list[str] = []
        with private_file(path, overwrite=overwrite) as file:

            def write(response: pb.BackupResponse) -> None:
                missing.extend(response.missing)
                file.write(response.data)

            await drain(self._transport, Call("Backup", request, write, lengthy=True))
        return missing

    # Tokens

    async def create_token(
        self,
        name: str,
        role: str,
        *,
        galleries: str | Iterable[str] | None = None,
        groups: str | Iterable[str] | None = None,
        probes_per_s: int | None = None,
        expires_at: moments.Expiry | None = None,
    ) -> str:
        """Make a token and return its secret, which cannot be shown again.

        `role` is "identify", "search", "enrol", "backup" or "admin". Without `galleries` it may use them all.
        With `groups`, the first two roles find only subjects in one of those. `probes_per_s` is 1,000 by
        default, and for "admin" 0, which is no limit.
        """
        group_filter = wire.groups_message(groups)
        if group_filter is not None and not group_filter.names:
            raise InvalidInputError("a token for no groups would find nobody; name one, or leave groups out")
        token = wire.build(
            token_pb2.Token,
            name=name,
            role=role,
            all_galleries=galleries is None,
            galleries=[galleries] if isinstance(galleries, str) else galleries,
            groups=group_filter.names if group_filter else None,
            probes_per_s=probes_per_s,
            expires_at=moments.to_seconds(expires_at) or None,
        )
        response = await self._transport.call(Call("CreateToken", token_pb2.CreateTokenRequest(token=token)))
        return str(response.secret)

    async def tokens(self) -> list[TokenInfo]:
        """The tokens by name, without their secrets."""
        response = await self._transport.call(Call("ListTokens", token_pb2.ListTokensRequest()))
        return [wire.token_from(token) for token in response.tokens]

    async def rotate_token(self, name: str) -> str:
        """Give a token a new secret, and return that. The old one stops working at once."""
        request = wire.build(token_pb2.RotateTokenRequest, name=name)
        response = await self._transport.call(Call("RotateToken", request))
        return str(response.secret)

    async def revoke_token(self, name: str) -> None:
        """Delete a token, and end its open streams."""
        await self._transport.call(Call("RevokeToken", wire.build(token_pb2.RevokeTokenRequest, name=name)))

    # The cluster

    async def members(self) -> list[Member]:
        """The cluster's members, by name."""
        response = await self._transport.call(Call("GetCluster", cluster_pb2.GetClusterRequest()))
        return [wire.member_from(member) for member in response.members]

    async def remove_member(self, name: str) -> None:
        """Take a member out of the cluster for good. It stops, and its folder is left for you to destroy."""
        await self._transport.call(
            Call("RemoveMember", wire.build(cluster_pb2.RemoveMemberRequest, name=name))
        )

    async def step_down(self) -> None:
        """Have the leader hand over to another member."""
        await self._transport.call(Call("StepDown", cluster_pb2.StepDownRequest()))
