"""Recognise a write that is sent again, by its request id, and give it the first answer.

A request id belongs to one gallery, from its creation until it is dropped. The drop's own receipt is filed
under the bare name, so that sending the drop again spares a new gallery of that name.

A receipt also keeps what a restore must repeat. A crash just after a commit loses the write's audit line,
and the line of the client's second try then stands in for it.
"""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from veildex.errors import InvalidInputError
from veildex_server.engine.values import Effect, WriteIdentity
from veildex_server.kernels.jit import Ints
from veildex_server.storage.draft import Draft
from veildex_server.storage.state import Gallery
from veildex_server.storage.store import Store

_FINGERPRINT_BYTES = 4  # enough to tell two requests apart, and too few to rebuild anything from
_SIZE_BYTES = 4
_KEPT_IDS_MAX = 4096
_KEPT_VALUES = ("made_at", "gallery_id", "renewing", "threshold")
_KEPT_IDS = ("about", "deleted", "suspended", "resumed", "regrouped", "succeeded", "successors")


def _scopes(gallery: Gallery | None, name: str) -> list[str]:
    """Where a request's receipt may be filed. A new one goes in the first."""
    dropped = f"{name}\0"
    if gallery is None:
        return [dropped]
    format_1 = [] if gallery.id else [""]  # It filed every request id together.
    return [f"{name}\0{gallery.id}\0", dropped, *format_1]


def _key(scope: str, request: WriteIdentity) -> bytes:
    return hashlib.sha256((scope + request.id).encode()).digest()[:16]


def _fingerprint(request: WriteIdentity) -> bytes:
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


def _encode(effect: Effect) -> bytes:
    answer = _pack(effect.answer)
    sized_answer = len(answer).to_bytes(_SIZE_BYTES, "little") + answer
    ids = {name: each for name in _KEPT_IDS if (each := getattr(effect, name)) is not None and len(each)}
    only_adds = ids.keys() == {"about"} and len(effect.answer) and not effect.is_counts
    if only_adds or any(len(each) > _KEPT_IDS_MAX for each in ids.values()):
        return sized_answer
    kept = {name: getattr(effect, name) for name in _KEPT_VALUES}
    return sized_answer + json.dumps(kept | {name: each.tolist() for name, each in ids.items()}).encode()


def _decode(data: bytes) -> Effect:
    answer_end = _SIZE_BYTES + int.from_bytes(data[:_SIZE_BYTES], "little")
    effect = Effect(_unpack(data[_SIZE_BYTES:answer_end]), repeated=True)
    for name, value in json.loads(data[answer_end:] or b"{}").items():
        setattr(effect, name, np.array(value, np.int64) if name in _KEPT_IDS else value)
    return effect


def repeats(
    store: Store,
    uncommitted: Sequence[Draft],
    gallery: Gallery | None,
    name: str,
    requests: Sequence[WriteIdentity],
) -> dict[WriteIdentity, Effect]:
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
            body = receipt[_FINGERPRINT_BYTES:]
            is_format_1 = not scope  # It kept the answer alone.
            answers[request] = Effect(_unpack(body), repeated=True) if is_format_1 else _decode(body)
        elif scope in (scopes[0], ""):
            raise InvalidInputError("this request id was used for a different write; give each write its own")
    return answers


def file_receipt(
    draft: Draft, gallery: Gallery | None, name: str, request: WriteIdentity, effect: Effect
) -> None:
    """`gallery` is as the write has left it."""
    if request.id:
        draft.receipts[_key(_scopes(gallery, name)[0], request)] = _fingerprint(request) + _encode(effect)
