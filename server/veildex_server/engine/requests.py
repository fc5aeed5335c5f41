"""Recognise a write that is sent again, by its request id, and give it the first answer.

A request id belongs to one gallery, from its creation until it is dropped. The drop's own receipt is filed
under the bare name, so that sending the drop again spares a new gallery of that name.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from veildex.errors import InvalidInputError
from veildex_server.engine.values import Effect, Request
from veildex_server.kernels.jit import Ints
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery
from veildex_server.storage.store import Store

_FINGERPRINT_BYTES = 4  # enough to tell two requests apart, and too few to rebuild anything from


def _scopes(gallery: Gallery | None, name: str) -> list[str]:
    """Where a request's receipt may be filed. A new one goes in the first."""
    dropped = f"{name}\0"
    if gallery is None:
        return [dropped]
    format_1 = [] if gallery.id else [""]  # It filed every request id together.
    return [f"{name}\0{gallery.id}\0", dropped, *format_1]


def _key(scope: str, request: Request) -> bytes:
    return hashlib.sha256((scope + request.id).encode()).digest()[:16]


def _fingerprint(request: Request) -> bytes:
    return hashlib.sha256(request.content + request.id.encode()).digest()[:_FINGERPRINT_BYTES]


def _pack(numbers: Ints) -> bytes:
    """As runs of consecutive numbers: the first of each, then the length of each."""
    if len(numbers) <= 1:
        return numbers.tobytes() + (1).to_bytes(8, "little") * len(numbers)
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1]) != 1)
    return np.concatenate((numbers[starts], np.diff(starts, append=len(numbers)))).tobytes()


def _unpack(data: bytes) -> Ints:
    firsts, lengths = np.frombuffer(data, np.int64).reshape(2, -1)
    numbers: Ints = np.arange(lengths.sum()) + (firsts - lengths.cumsum() + lengths).repeat(lengths)
    return numbers


def repeats(
    store: Store,
    uncommitted: Sequence[Draft],
    gallery: Gallery | None,
    name: str,
    requests: Sequence[Request],
) -> dict[Request, Effect]:
    """The first answers to those of the requests that have been made before."""
    scopes = _scopes(gallery, name)
    by_key = {_key(scope, each): (scope, each) for each in requests if each.id for scope in scopes}
    receipts = store.receipts.find(by_key)
    for draft in uncommitted:
        receipts |= {key: draft.receipts[key] for key in draft.receipts.keys() & by_key.keys()}
    answers = {}
    for key, receipt in receipts.items():
        scope, request = by_key[key]
        if receipt.startswith(_fingerprint(request)):
            answers[request] = Effect(_unpack(receipt[_FINGERPRINT_BYTES:]), repeated=True)
        elif scope in (scopes[0], ""):
            raise InvalidInputError("this request id was used for a different write; give each write its own")
    return answers


def file_receipt(draft: Draft, gallery: Gallery | None, name: str, request: Request, effect: Effect) -> None:
    """`gallery` is as the write has left it."""
    if request.id:
        draft.receipts[_key(_scopes(gallery, name)[0], request)] = _fingerprint(request) + _pack(
            effect.answer
        )
