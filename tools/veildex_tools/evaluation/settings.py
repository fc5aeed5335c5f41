"""The schemes to evaluate, with their parameters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from veildex import Key, Protector, Scheme
from veildex.errors import InvalidInputError
from veildex.protection import SCHEMES
from veildex_tools import plugins

PAPER: Mapping[str, Mapping[str, int]] = {
    "sign": {},
    "biohash": {"bits": 512},
    "iom-grp": {"m": 512, "q": 16},
    "iom-urp": {"m": 512, "p": 10, "k": 50},
}
COSINE = "cosine"  # the label of the unprotected baseline
DEFAULT = "default"  # the label of the protector that has no option set
_PROTECTOR_OPTIONS = {"key", "dimension", "scheme", "model", "center", "per_subject"}


@dataclass(frozen=True)
class Setting:
    label: str  # A built-in scheme's bare name means the paper's parameters.
    kind: type[Scheme]
    options: Mapping[str, Any]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `NAME` or `module:Class`, and any `,parameter=value` after it."""
        name, *assignments = text.split(",")
        parameters = {}
        for assignment in assignments:
            if not re.fullmatch(r"\w+=-?\d{1,10}", assignment):
                raise InvalidInputError(
                    f"expected whole-number parameters, as in iom-urp,p=2; received {text!r}"
                )
            parameter, value = assignment.split("=")
            parameters[parameter] = int(value)
        if parameters.keys() & _PROTECTOR_OPTIONS:
            raise InvalidInputError(f"expected only the scheme's own parameters, received {text!r}")
        kind = SCHEMES.get(name) or _plug_in(name)
        label = ",".join([kind.name, *assignments])
        return cls(label, kind, options={**PAPER.get(kind.name, {}), **parameters})

    @property
    def parameters(self) -> str:
        return ", ".join(f"{name} = {value}" for name, value in self.options.items())

    def protector(self, key: Key, dimension: int, *, per_subject: bool = False) -> Protector:
        return Protector(
            key if self.kind.keyed else None,
            dimension=dimension,
            scheme=self.kind,
            per_subject=per_subject,
            **self.options,
        )


def _plug_in(name: str) -> type[Scheme]:
    if ":" not in name:
        raise InvalidInputError(f"expected one of {', '.join(PAPER)} or module:Class, received {name!r}")
    kind = plugins.load(name)
    if kind.name in (COSINE, DEFAULT):
        raise InvalidInputError(f"{name!r} needs a `name`, other than {COSINE!r} and {DEFAULT!r}")
    return kind
