"""Create, list, rotate and revoke the tokens that a server accepts."""

from collections.abc import Iterable

from veildex import wire
from veildex.calls import Call, Handle, Operation
from veildex.results import TokenInfo
from veildex.v1 import token_pb2 as pb


def create_token(
    self: Handle,
    name: str,
    role: str,
    *,
    galleries: str | Iterable[str] | None = None,
    probes_per_s: int | None = None,
) -> Operation[str]:
    """Make a token and return its secret, which cannot be shown again.

    `role` is "identify", "search", "enrol" or "admin". Without `galleries` it may use them all.
    `probes_per_s` is 1,000 by default, and for "admin" 0, which is no limit.
    """
    scope = {"galleries": [galleries] if isinstance(galleries, str) else galleries}
    token = wire.build(
        pb.Token, name=name, role=role, all_galleries=galleries is None, probes_per_s=probes_per_s, **scope
    )
    return str((yield Call("CreateToken", pb.CreateTokenRequest(token=token))).secret)


def tokens(self: Handle) -> Operation[list[TokenInfo]]:
    """The tokens by name, without their secrets."""
    return [
        TokenInfo(each.name, each.role, list(each.galleries) or None, each.probes_per_s, each.created)
        for each in (yield Call("ListTokens", pb.ListTokensRequest())).tokens
    ]


def rotate_token(self: Handle, name: str) -> Operation[str]:
    """Give a token a new secret, and return that. The old one stops working at once."""
    return str((yield Call("RotateToken", wire.build(pb.RotateTokenRequest, name=name))).secret)


def revoke_token(self: Handle, name: str) -> Operation[None]:
    """Delete a token, and end its open streams."""
    yield Call("RevokeToken", wire.build(pb.RevokeTokenRequest, name=name))
