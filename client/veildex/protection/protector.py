"""From embeddings to templates: the steps that all schemes share, and the format that records them."""

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from veildex import hints, limits
from veildex.errors import FormatMismatchError, InvalidInputError
from veildex.protection import center as centers
from veildex.protection.arithmetic import Vectors, chunks, rotate
from veildex.protection.biohash import BioHash
from veildex.protection.embeddings import as_rows, unit_rows
from veildex.protection.iom_grp import IomGrp
from veildex.protection.iom_urp import IomUrp
from veildex.protection.key import Key
from veildex.protection.scheme import BATCH_VALUES, DEFINED, Scheme, Symbols, pack
from veildex.protection.sign import Sign
from veildex.protection.similarity import require_above_strangers, similarity_of
from veildex.templates import TemplateFormat, Templates

if TYPE_CHECKING:
    from veildex.protection.lone import LoneRows

Secret = Key | bytes | str

SCHEMES: Mapping[str, type[Scheme]] = {each.name: each for each in (BioHash, IomGrp, IomUrp, Sign)}

_LONE_ROWS_MIN = 64  # Loading Numba takes half a second, which a command with a few probes would not regain.
_CENTER_CHECK = "center_check"
_HINTED_DIMENSION_MIN = 64  # Below it, biohash's projections are too far from independent normals.


class Protector:
    """Makes templates of one format. It never changes, so threads may share it.

    `bits` is the width of a `biohash` template, 2,048 unless given. `center` is the mean of many people's
    unit embeddings. With `per_subject`, each call needs the subject's `secret`.
    """

    def __init__(
        self,
        key: Key | None,
        *,
        dimension: int,
        scheme: str | type[Scheme] = "biohash",
        bits: int | None = None,
        model: str = "",
        center: ArrayLike | None = None,
        per_subject: bool = False,
        **parameters: int,
    ) -> None:
        kind = _scheme_class(scheme)
        dimension = limits.within("dimension", dimension, 2, limits.DIMENSION_MAX)
        parameters = _with_defaults(kind, parameters if bits is None else {"bits": bits, **parameters})
        if not isinstance(model, str):
            raise InvalidInputError(f"expected the model's name as text, received {type(model).__name__}")
        _check_key(kind, key)
        if not kind.keyed and (center is not None or per_subject):
            raise InvalidInputError(f"center and per_subject need a key, which {kind.name!r} does not take")
        self._key = key or Key(bytes(32))
        self._center = None if center is None else centers.checked(center, dimension)
        build: Any = kind  # Each scheme has a signature of its own.
        self._scheme: Scheme = build(Key(self._key.stream(32, "scheme", kind.name)), dimension, **parameters)
        # The server has a model of hints for these two alone, and not for a plug-in derived from them.
        hinted = kind is IomGrp or (kind is BioHash and dimension >= _HINTED_DIMENSION_MIN)
        self._hinted = self._scheme if hinted and isinstance(self._scheme, BioHash | IomGrp) else None
        self._lone_rows_seen: Iterator[int] = itertools.count()
        if self._center is not None:
            parameters[_CENTER_CHECK] = centers.digest(self._center)
        self.format = TemplateFormat(
            scheme=kind.name,
            bits=self._scheme.symbols * self._scheme.symbol_bits,
            symbol_bits=self._scheme.symbol_bits,
            dimension=dimension,
            model=model,
            key_id=key.id if key else "",
            parameters=parameters,
            center=b"" if self._center is None else centers.encrypt(self._center, self._key),
            per_subject=bool(per_subject),
        )

    @classmethod
    def fit(cls, key: Key, embeddings: ArrayLike, subjects: Iterable[str], **options: Any) -> Self:
        """A protector for a face model, from the people who are about to be enrolled.

        It takes the dimension from them, and centres the embeddings if they share an offset, as dlib's do.
        `options` are those of `Protector`. Later, get the same protector from `for_format` or a `KeyRing`.
        """
        try:
            dimension = np.shape(next(iter(embeddings)))[-1]  # type: ignore[arg-type]
        except (TypeError, IndexError, StopIteration):
            raise InvalidInputError("expected an embedding for each subject, as a 2-D array") from None
        rows, labels = (
            as_rows(embeddings, dimension),
            [subjects] if isinstance(subjects, str) else list(subjects),
        )
        if len(labels) != len(rows):
            raise InvalidInputError(f"received {len(rows):,} embeddings, but subjects for {len(labels):,}")
        first_rows = sorted({label: row for row, label in reversed(list(enumerate(labels)))}.values())
        offset = centers.measure(
            unit_rows(rows[row : row + 1], None, row)[0] for row in first_rows[: centers.PEOPLE_ENOUGH]
        )
        offset.require_centred("pass Protector a center of your own")
        return cls(key, dimension=dimension, center=offset.center, **options)

    @classmethod
    def for_format(
        cls, key: Key | None, format: TemplateFormat, *, scheme: type[Scheme] | None = None
    ) -> Self:
        """Rebuild the protector behind one of `gallery.formats`. A plug-in's class must be defined."""
        if not isinstance(format, TemplateFormat):
            raise InvalidInputError(f"expected one TemplateFormat, received {type(format).__name__}")
        if format.scheme == "external":
            raise InvalidInputError(
                f"templates of {format.model!r} are made elsewhere; wrap them in Templates(bits, format)"
            )
        if format.parts:
            raise InvalidInputError(
                "a fused format has a protector for each of format.parts; join their templates with fuse()"
            )
        kind = _scheme_class(scheme or format.scheme)
        if kind.name != format.scheme:
            raise FormatMismatchError(f"expected the scheme {format.scheme!r}, received {kind.name!r}")
        _check_key(kind, key)
        if key and key.id != format.key_id:
            raise FormatMismatchError(
                f"wrong key: expected key {format.key_id!r}, received {key.id!r}; "
                "load the key that this gallery's templates were made with"
            )
        protector = cls(
            key,
            dimension=format.dimension,
            scheme=kind,
            model=format.model,
            center=centers.decrypt(format.center, key) if key and format.center else None,
            per_subject=format.per_subject,
            **{name: value for name, value in format.parameters.items() if name != _CENTER_CHECK},
        )
        if protector.format != format:
            raise FormatMismatchError(f"cannot rebuild the format: {format.differences(protector.format)}")
        return protector

    @property
    def center(self) -> Vectors | None:
        """The centre in the clear, to carry over to a protector with a new key."""
        return self._center

    @property
    def scheme(self) -> Scheme:
        """The keyed map from centred unit embeddings to symbols. It is as secret as the key."""
        return self._scheme

    def protect(self, embeddings: ArrayLike, *, secret: Secret | Iterable[Secret] | None = None) -> Templates:
        """Templates to enrol, from one embedding or a 2-D array. `secret` is one for all, or one a row."""
        return self._templates(embeddings, secret, None)

    def probe(self, embeddings: ArrayLike, *, secret: Secret | Iterable[Secret] | None = None) -> Templates:
        """The same bits as `protect` gives, with hints for approximate search if the scheme has them."""
        return self._templates(embeddings, secret, self._hinted)

    def warm_up(self) -> None:
        """Load now the quicker way to protect one embedding at a time, which otherwise stalls the 65th.

        It needs Numba, and takes half a second, or some seconds the first time on a machine.
        """
        if self._lone_rows:
            self._lone_rows_seen = itertools.repeat(_LONE_ROWS_MIN)

    def threshold(
        self,
        *,
        cosine_similarity: float | None = None,
        cosine_distance: float | None = None,
        euclidean_distance: float | None = None,
        embedding_length: float | None = None,
    ) -> int:
        """The distance to expect between the templates of two embeddings, as the model compares them.

        A Euclidean distance needs the mean length of the model's embeddings, which is not always 1.
        """
        similarity = similarity_of(cosine_similarity, cosine_distance, euclidean_distance, embedding_length)
        shared = 0.0 if self._center is None else centers.length(self._center) ** 2
        require_above_strangers(similarity, shared)
        return round(self._scheme.expected_distance((similarity - shared) / (1 - shared)))

    @cached_property
    def _lone_rows(self) -> "LoneRows | None":
        is_plain = type(self._scheme) is BioHash and not self.format.per_subject
        return cast(BioHash, self._scheme).lone_rows(self._center) if is_plain else None

    def _templates(self, embeddings: ArrayLike, secret: object, hinted: BioHash | IomGrp | None) -> Templates:
        format = self.format
        rows = as_rows(embeddings, format.dimension)
        is_lone = len(rows) == 1 and secret is None and next(self._lone_rows_seen) >= _LONE_ROWS_MIN
        if is_lone and self._lone_rows and (made := self._lone_rows.protect(rows, hinted is not None)):
            return Templates(made[0], format, made[1] if hinted else None)
        secrets = self._secrets(secret, len(rows))
        bits = np.empty((len(rows), format.row_bytes), np.uint8)
        bands = np.empty((len(rows) if hinted else 0, format.symbols), np.uint8)
        for chunk in chunks(len(rows), self._scheme.row_values, BATCH_VALUES):
            unit = unit_rows(rows[chunk], self._center, chunk.start)
            if secrets:
                unit = rotate(unit, self._key, "subject", secrets[chunk])
            if hinted:
                symbols, margins = hinted.encode_with_margins(unit)
                bands[chunk] = hints.from_margins(margins)
            else:
                symbols = self._encode(unit)
            bits[chunk] = pack(symbols, format.symbol_bits)
        return Templates(bits, format, bands if hinted else None)

    def _encode(self, unit: Vectors) -> Symbols:
        """Hold a plug-in to its word, since packing would silently cut a symbol that is too wide."""
        symbols = np.asarray(self._scheme.encode(unit))
        shape, end = (len(unit), self.format.symbols), 1 << self.format.symbol_bits
        kind = symbols.dtype.kind
        if symbols.shape == shape and (
            kind == "b" or (kind in "iu" and 0 <= symbols.min() <= symbols.max() < end)
        ):
            return symbols
        raise InvalidInputError(
            f"expected {self.format.scheme!r} to encode an array of shape {shape} with integers from 0 to "
            f"{end - 1}, received {symbols.dtype} values of shape {symbols.shape}"
        )

    def _secrets(self, secret: object, rows: int) -> Sequence[Secret]:
        """A secret for each row, or none at all."""
        if not self.format.per_subject:
            if secret is not None:
                raise InvalidInputError("a secret would be ignored, as this format is not per_subject")
            return ()
        if secret is None:
            raise InvalidInputError("this format is per_subject; pass the subject's secret as secret=")
        secrets: list[Any] = (
            list(secret)
            if isinstance(secret, Iterable) and not isinstance(secret, Secret)
            else [secret] * rows
        )
        if len(secrets) != rows:
            raise InvalidInputError(
                f"expected one secret, or one for each of {rows} rows, received {len(secrets)}"
            )
        for row, each in enumerate(secrets):
            if not isinstance(each, Secret) or not each:
                raise InvalidInputError(
                    f"expected the secret of row {row} as a Key, bytes or text, and not empty"
                )
        return secrets

    def __repr__(self) -> str:
        return f"<Protector: {self.format.scheme}, {self.format.bits} bits>"


def _scheme_class(scheme: object) -> type[Scheme]:
    if isinstance(scheme, str):
        scheme = SCHEMES.get(scheme) or DEFINED.get(scheme, scheme)
    if not (isinstance(scheme, type) and issubclass(scheme, Scheme)):
        raise InvalidInputError(
            f"expected one of the schemes {', '.join(SCHEMES)}, received {scheme!r}; "
            "for a plug-in, first import the module that defines it, or give that as --plugin MODULE"
        )
    name = getattr(scheme, "name", None)
    if not isinstance(name, str) or name in ("external", "fused") or SCHEMES.get(name, scheme) is not scheme:
        raise InvalidInputError(
            f"{scheme.__name__} needs a `name` that veildex does not use, received {name!r}"
        )
    return scheme


def _with_defaults(kind: type[Scheme], given: Mapping[str, int]) -> dict[str, int]:
    """Every parameter of the scheme, so that a format does not depend on one release's defaults."""
    declared = inspect.signature(kind).parameters.values()
    defaults = {
        each.name: None if each.default is each.empty else each.default
        for each in declared
        if each.kind is each.KEYWORD_ONLY
    }
    if unknown := given.keys() - defaults.keys():
        raise InvalidInputError(
            f"the scheme {kind.name!r} takes {', '.join(defaults) or 'no parameters'}, "
            f"received {', '.join(sorted(unknown))}"
        )
    values = {**defaults, **given}
    return {name: limits.within(name, value, -(1 << 31), (1 << 31) - 1) for name, value in values.items()}


def _check_key(kind: type[Scheme], key: object) -> None:
    if kind.keyed and not isinstance(key, Key):
        raise InvalidInputError(
            f"the scheme {kind.name!r} expected a Key, received {type(key).__name__}; "
            "use Key.generate() or Key.load()"
        )
    if not kind.keyed and key is not None:
        raise InvalidInputError(f"the scheme {kind.name!r} protects nothing and takes no key; pass key=None")
