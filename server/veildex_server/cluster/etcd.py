"""Requests to etcd's JSON gateway, in the terms that etcd 3.4 to 3.6 share. `registry` has the keys."""

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from veildex.errors import UnavailableError
from veildex_server.settings import ClusterSettings

_TIMEOUT_S = 0.6  # A silent node must be given up well within a read lease.
_REASON_SHOWN_MAX = 300

Clause = dict[str, Any]


class Entry(NamedTuple):
    value: str
    created: int  # revisions
    modified: int


class Outcome(NamedTuple):
    succeeded: bool
    entries: dict[str, Entry]  # from every `get_under` of the branch that ran


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _decoded(text: str) -> str:
    return base64.b64decode(text).decode(errors="replace")


def created_at(key: str, revision: int) -> Clause:
    """An absent key was created at revision 0."""
    return {"key": _encoded(key), "target": "CREATE", "result": "EQUAL", "create_revision": revision}


def modified_at(key: str, revision: int) -> Clause:
    return {"key": _encoded(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}


def has_value(key: str, value: str) -> Clause:
    return {"key": _encoded(key), "target": "VALUE", "result": "EQUAL", "value": _encoded(value)}


def put(key: str, value: str, lease: int = 0) -> Clause:
    return {"request_put": {"key": _encoded(key), "value": _encoded(value), "lease": str(lease)}}


def delete(key: str) -> Clause:
    return {"request_delete_range": {"key": _encoded(key)}}


def get_under(prefix: str) -> Clause:
    end = prefix[:-1] + chr(ord(prefix[-1]) + 1)
    return {"request_range": {"key": _encoded(prefix), "range_end": _encoded(end)}}


class Etcd:
    """Each method makes one attempt. After a failure, the next goes to another node."""

    def __init__(self, settings: ClusterSettings) -> None:
        self._session = session = requests.Session()
        session.trust_env = False  # A proxy that is set for the web has no business here.
        session.verify = str(settings.etcd_ca) if settings.etcd_ca else True
        if settings.etcd_certificate:
            session.cert = str(settings.etcd_certificate), str(settings.etcd_key)
        self._nodes = [
            Etcd3Client(
                url.hostname or "",
                url.port or 0,
                url.scheme,
                timeout=_TIMEOUT_S,
                api_path="/v3/",
                session=session,
            )
            for url in map(urlsplit, settings.etcd_urls)
        ]
        self._current = 0

    def close(self) -> None:
        self._session.close()

    def _post(self, path: str, body: Clause) -> Any:
        index = self._current
        node = self._nodes[index]
        try:
            answer = node.post(node.get_url(path), json=body)
            answer = answer.get("result", answer)  # where the gateway stands in for a stream
            if "header" not in answer:
                raise Etcd3Exception(str(answer))
        except (Etcd3Exception, OSError) as error:
            self._current = (index + 1) % len(self._nodes)
            reason = str(getattr(error, "detail_text", error))[:_REASON_SHOWN_MAX]
            raise UnavailableError(f"cannot use etcd at {node.base_url}: {reason}") from None
        return answer

    def transact(
        self, when: Sequence[Clause], then: Sequence[Clause], otherwise: Sequence[Clause]
    ) -> Outcome:
        """It is linearizable, even if it only reads."""
        answer = self._post("kv/txn", {"compare": when, "success": then, "failure": otherwise})
        entries = {
            _decoded(each["key"]): Entry(
                _decoded(each.get("value", "")), int(each["create_revision"]), int(each["mod_revision"])
            )
            for response in answer.get("responses", ())
            for each in response.get("response_range", {}).get("kvs", ())
        }
        return Outcome(answer.get("succeeded", False), entries)

    def grant_lease(self, ttl_s: int) -> int:
        return int(self._post("lease/grant", {"TTL": ttl_s})["ID"])

    def keep_alive(self, lease: int) -> bool:
        """False if it has expired."""
        return int(self._post("lease/keepalive", {"ID": str(lease)}).get("TTL", 0)) > 0
