"""Whoever made a call, as the service sees them."""

from typing import Any

from veildex_server.engine.values import CallerCheck, Effect
from veildex_server.rpc import audit


class Caller:
    __slots__ = ("check", "galleries", "written")

    def __init__(self, check: CallerCheck, galleries: frozenset[str] | None = None) -> None:
        self.check = check  # raises if the caller has stopped waiting
        self.galleries = galleries  # that they may know of; None for all
        self.written: audit.Fields | None = None  # what their write did, once it is committed

    def did(self, **fields: Any) -> None:
        self.written = fields

    def wrote(self, effect: Effect) -> Effect:
        self.written = audit.effect_fields(effect)
        return effect
