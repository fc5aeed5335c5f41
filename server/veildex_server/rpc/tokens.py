"""TokenService, and the file in the data folder that holds each token's hash. Roles are in `access`."""

import hashlib
import json
import logging
import secrets
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from google.protobuf import json_format

from veildex import limits, moments, names
from veildex.errors import (
    AlreadyExistsError,
    AuthenticationError,
    DamageError,
    FolderError,
    InvalidInputError,
    NotFoundError,
    StateError,
    VeildexError,
)
from veildex.output import private_file
from veildex.v1 import token_pb2 as pb
from veildex_server.engine.replica import TOKENS_FILE_NAME, ReplicaEngine
from veildex_server.rpc.access import ADMIN, BACKUP, IDENTIFY, ROLES, SEARCH
from veildex_server.rpc.caller import Caller
from veildex_server.rpc.capacity import Rate

_log = logging.getLogger(__name__)
ADMIN_FILE_NAME = "admin.token"
REVOKED_FILE_NAME = "revoked-tokens.txt"
_FIRST_NAME = "admin"
_FINGERPRINT_DIGITS = 16  # of a secret's hash, by which the audit log names it
_TOKENS_MAX = 10_000
_PROBES_PER_S_DEFAULT = 1000
_LISTING_BYTES_MAX = limits.MESSAGE_BYTES_MAX // 2  # so that one message lists them all


def _hash(secret: str) -> str:
    # A secret is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


class Token:
    def __init__(self, message: pb.Token) -> None:
        self.message, self.name, self.role = message, message.name, message.role
        self.galleries = None if message.all_galleries else frozenset(message.galleries)
        self.rate = Rate(message.probes_per_s) if message.probes_per_s else None
        self.groups, self.expires_at = frozenset(message.groups), message.expires_at
        self.revoked = False

    def why_void(self) -> str:
        if self.revoked:
            return "the token has been revoked"
        return "the token has expired" if self.expires_at and self.expires_at <= time.time() else ""

    def require_live(self) -> None:
        if reason := self.why_void():
            raise AuthenticationError(reason)


def _checked(asked: pb.Token) -> pb.Token:
    if asked.role not in ROLES:
        raise InvalidInputError(f"the role must be one of {', '.join(ROLES)}; received {asked.role[:50]!r}")
    if asked.all_galleries == bool(asked.galleries):
        raise InvalidInputError("a token is for all galleries, or else for one or more that it names")
    limits.within("the number of a token's galleries", len(asked.galleries), 0, limits.GALLERIES_MAX)
    if asked.role == BACKUP and asked.galleries:
        raise InvalidInputError("a backup is of all galleries, so its token cannot be limited to some")
    if asked.groups and asked.role not in (IDENTIFY, SEARCH):
        raise InvalidInputError("only a token with the role 'identify' or 'search' can be limited to groups")
    if asked.HasField("expires_at") and moments.checked(asked.expires_at) <= time.time():
        raise InvalidInputError("the token's expiry has passed; create one that expires later")
    default_rate = 0 if asked.role == ADMIN else _PROBES_PER_S_DEFAULT
    return pb.Token(
        name=names.name(asked.name, "token"),
        role=asked.role,
        galleries=sorted({names.name(each, "gallery") for each in asked.galleries}),
        all_galleries=asked.all_galleries,
        probes_per_s=asked.probes_per_s if asked.HasField("probes_per_s") else default_rate,
        created=datetime.now(UTC).strftime("%FT%TZ"),
        groups=names.groups(asked.groups),
        expires_at=asked.expires_at or None,
    )


def _minted(asked: pb.Token) -> tuple[str, dict[str, Token]]:
    secret = f"vdx_{secrets.token_urlsafe(32)}"
    return secret, {_hash(secret): Token(_checked(asked))}


def _manages_tokens(tokens: Iterable[Token]) -> bool:
    """For good, and not only until they expire."""
    return any(token.role == ADMIN and token.galleries is None and not token.expires_at for token in tokens)


def _parsed(stored: bytes) -> dict[str, Token]:
    return {
        key: Token(json_format.ParseDict(values, pb.Token())) for key, values in json.loads(stored).items()
    }


def _serialised(by_hash: dict[str, Token]) -> bytes:
    values = {key: json_format.MessageToDict(token.message) for key, token in by_hash.items()}
    return json.dumps(values, indent=1).encode()


def _write(folder: Path, stored: bytes) -> None:
    with private_file(folder / TOKENS_FILE_NAME, overwrite=True) as file:
        file.write(stored)


def _read(folder: Path) -> dict[str, Token]:
    """Without those that a restore has found to be revoked since the file was written."""
    path, revoked_path = folder / TOKENS_FILE_NAME, folder / REVOKED_FILE_NAME
    try:
        by_hash = _parsed(path.read_bytes()) if path.exists() else {}
        revoked = set(revoked_path.read_text().split()) if revoked_path.exists() else set()
        return {key: token for key, token in by_hash.items() if key[:_FINGERPRINT_DIGITS] not in revoked}
    except OSError as error:
        raise FolderError(f"cannot read the tokens in {folder}: {error.strerror}") from None
    except (ValueError, AttributeError, TypeError, json_format.Error):
        raise DamageError(
            f"{path} is damaged; put back a copy, or remove it and create the tokens again"
        ) from None


def keep_revoked(folder: Path, fingerprints: Iterable[str]) -> None:
    """Make these secrets useless in a folder, whichever file of tokens is copied into it."""
    with private_file(folder / REVOKED_FILE_NAME, text=True, overwrite=True) as file:
        file.writelines(f"{fingerprint}\n" for fingerprint in fingerprints)


class Tokens:
    """Of a data folder whose lock is held. The first use of a folder makes the token `admin`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._admin_path = folder, folder / ADMIN_FILE_NAME
        self._by_hash: dict[str, Token] = {}  # replaced whole, so that calls read it with no lock
        self._changing = threading.Lock()
        self._load()

    def _load(self) -> None:
        self._by_hash = _read(self._folder)
        tokens = self._by_hash.values()
        if not _manages_tokens(tokens) and all(token.name != _FIRST_NAME for token in tokens):
            secret, first = _minted(pb.Token(name=_FIRST_NAME, role=ADMIN, all_galleries=True))
            self._write_admin(secret)
            self._commit(self._by_hash | first)

    def authenticate(self, authorization: str) -> Token:
        token = self._by_hash.get(_hash(authorization[7:]))
        if token is None or authorization[:7].lower() != "bearer ":
            raise AuthenticationError(
                f"the token is missing, wrong or revoked; a server writes its first to {ADMIN_FILE_NAME}"
            )
        return token

    def _write_admin(self, secret: str) -> None:
        with private_file(self._admin_path, text=True, overwrite=True) as file:
            file.write(f"{secret}\n")

    def _commit(self, by_hash: dict[str, Token]) -> list[str]:
        """Returns the fingerprints of the secrets that it revokes."""
        revoked = self._by_hash.keys() - by_hash.keys()
        self._store(by_hash)
        return [key[:_FINGERPRINT_DIGITS] for key in revoked]

    def _store(self, by_hash: dict[str, Token]) -> None:
        _write(self._folder, _serialised(by_hash))
        self._use(by_hash)

    def _use(self, by_hash: dict[str, Token]) -> None:
        before, self._by_hash = self._by_hash, by_hash
        for key in before.keys() - by_hash.keys():
            before[key].revoked = True

    def _split(self, name: str) -> tuple[Token, dict[str, Token]]:
        """The named token, and all the others."""
        name = names.name(name, "token")
        for key, token in self._by_hash.items():
            if token.name == name:
                return token, {other: each for other, each in self._by_hash.items() if other != key}
        raise NotFoundError(f"there is no token {name!r}")

    def CreateToken(self, request: pb.CreateTokenRequest, caller: Caller) -> pb.CreateTokenResponse:
        with self._changing:
            secret, new = _minted(request.token)
            messages = [token.message for token in (self._by_hash | new).values()]
            if any(each.name == messages[-1].name for each in messages[:-1]):
                raise AlreadyExistsError(
                    f"there is a token {messages[-1].name!r} already; rotate or revoke it"
                )
            limits.within("the number of tokens", len(messages), 1, _TOKENS_MAX)
            size = sum(each.ByteSize() for each in messages)
            limits.within("the bytes of all tokens' names and galleries", size, 0, _LISTING_BYTES_MAX)
            caller.check()
            self._commit(self._by_hash | new)
        made = messages[-1]
        limited = {"groups": made.groups[:], "expires_at": made.expires_at}
        given = {name: value for name, value in limited.items() if value}
        caller.did(target=made.name, role=made.role, galleries=made.galleries[:] or None, **given)
        return pb.CreateTokenResponse(secret=secret)

    def ListTokens(self, request: pb.ListTokensRequest, caller: Caller) -> pb.ListTokensResponse:
        messages = (token.message for token in self._by_hash.values())
        return pb.ListTokensResponse(tokens=sorted(messages, key=lambda each: each.name))

    def RotateToken(self, request: pb.RotateTokenRequest, caller: Caller) -> pb.RotateTokenResponse:
        with self._changing:
            old, others = self._split(request.name)
            secret, new = _minted(old.message)
            has_file = old.name == _FIRST_NAME and self._admin_path.exists()
            caller.check()
            caller.did(target=old.name, revoked=self._commit(others | new)[0])
            if has_file:
                self._write_admin(secret)
        return pb.RotateTokenResponse(secret=secret)

    def RevokeToken(self, request: pb.RevokeTokenRequest, caller: Caller) -> pb.RevokeTokenResponse:
        with self._changing:
            old, others = self._split(request.name)
            if not _manages_tokens(others.values()):
                raise StateError(
                    f"{old.name!r} is the last token that can manage tokens; rotate it, or create another"
                )
            caller.check()
            caller.did(target=old.name, revoked=self._commit(others)[0])
            if old.name == _FIRST_NAME:
                self._admin_path.unlink(missing_ok=True)
        return pb.RevokeTokenResponse()


class ReplicatedTokens(Tokens):
    """A cluster commits them like any write. The file is only a copy, for when the folder is alone again."""

    def __init__(self, engine: ReplicaEngine) -> None:
        self._engine, self._committed = engine, b""
        super().__init__(engine.folder)

    def _load(self) -> None:
        self._engine.watch_tokens(self._adopt)

    def of_founder(self) -> bytes:
        """Those that a single server would have on this folder."""
        return _serialised(Tokens(self._folder)._by_hash)

    def _store(self, by_hash: dict[str, Token]) -> None:
        self._engine.replace_tokens(self._committed, _serialised(by_hash))

    def _adopt(self, committed: bytes) -> None:
        # A token that stays is the same object, since open calls and its rate go by that.
        self._use({key: self._by_hash.get(key, token) for key, token in _parsed(committed).items()})
        self._committed = committed
        try:
            _write(self._folder, committed)
        except (OSError, VeildexError) as error:  # A revocation must work on a full disk.
            _log.error("%s is out of date: %s", TOKENS_FILE_NAME, error)
        with suppress(OSError, ValueError):
            if _hash(self._admin_path.read_text().strip()) not in self._by_hash:
                self._admin_path.unlink()
