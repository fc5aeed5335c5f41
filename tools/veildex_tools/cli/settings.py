"""The options that choose a template format and a threshold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import click

from veildex import limits
from veildex.errors import FormatMismatchError
from veildex.files import Batch
from veildex.protection import SCHEMES, Key, Protector
from veildex.protection.arithmetic import Vectors
from veildex.protection.scheme import DEFINED
from veildex.protection.similarity import require_above_strangers, similarity_of
from veildex.templates import TemplateFormat
from veildex_tools import plugins
from veildex_tools.cli.centering import Sample
from veildex_tools.cli.keys import Keys
from veildex_tools.cli.options import bundle, pairs


@dataclass(frozen=True)
class GallerySettings:
    """A format, as far as the command line chose it. None is a choice left open."""

    scheme: str | None = None
    bits: int | None = None
    symbol_bits: int | None = None
    model: str | None = None
    per_subject: bool | None = None
    parameters: Mapping[str, int] = field(default_factory=dict)

    def require(self, format: TemplateFormat, owner: str) -> TemplateFormat:
        """A format that exists already must agree with every choice that was made."""
        held = format.to_dict() | dict(format.parameters)
        for name, value in (vars(self) | dict(self.parameters)).items():
            if name != "parameters" and value not in (None, held.get(name)):
                raise FormatMismatchError(
                    f"{owner} has {name.replace('_', '-')} {held.get(name)!r}, but the options say {value!r}"
                )
        return format

    def with_model(self, model_id: str | None) -> "GallerySettings":
        """If the embeddings are made from photographs, the format records by which face model."""
        if model_id and self.model not in (None, model_id):
            raise click.UsageError(
                "--model names the model of embeddings; for photographs, give --face-model"
            )
        return replace(self, model=model_id or self.model)

    def over(self, old: TemplateFormat) -> "GallerySettings":
        """Fill what was left open from the format that is being renewed."""
        same = self.scheme in (None, old.scheme)
        changing = ("center_check", *(() if self.bits is None else ("bits",)))
        kept = {name: value for name, value in old.parameters.items() if same and name not in changing}
        return replace(
            self,
            scheme=self.scheme or old.scheme,
            model=old.model if self.model is None else self.model,
            per_subject=self.per_subject or old.per_subject,
            parameters=kept | dict(self.parameters),
        )

    def format(self, key: Key | None, dimension: int | None, center: Vectors | None = None) -> TemplateFormat:
        scheme = self.scheme or "biohash"
        if scheme == "external":
            if self.bits is None or key or dimension:
                raise click.UsageError("--scheme external takes --bits, and no key or embeddings")
            made = TemplateFormat.external(
                self.model or "", bits=self.bits, symbol_bits=self.symbol_bits or 1
            )
            return self.require(made, "an external format")
        if dimension is None:
            raise click.UsageError("give the embeddings' --dimension")
        if scheme not in DEFINED:
            raise click.UsageError(
                f"expected --scheme {', '.join(SCHEMES)} or external, or module:Class; received {scheme!r}"
            )
        if DEFINED[scheme].keyed != bool(key):
            advice = "takes no key" if key else "needs a key; `veildex key new FILE` makes one"
            raise click.UsageError(f"the scheme {scheme} {advice}")
        options: dict[str, Any] = {**self.parameters, **({} if self.bits is None else {"bits": self.bits})}
        protector = Protector(
            key,
            dimension=dimension,
            scheme=scheme,
            model=self.model or "",
            center=center,
            per_subject=bool(self.per_subject),
            **options,
        )
        return self.require(protector.format, f"the scheme {scheme}")

    def format_for(self, key: Key | None, first: Batch, center: Vectors | None) -> TemplateFormat:
        """The format for files that start with `first`."""
        if first.format:
            return self.require(first.format, "the file")
        if first.bits:
            external = replace(self, scheme="external", bits=self.bits or first.bits)
            return self.require(external.format(key, None), "a file of bare templates")
        return self.format(key, first.values.shape[1], center)


def _scheme_name(text: str) -> str:
    """Of a built-in scheme, or of a plug-in that is given as module:Class or has been imported."""
    return plugins.load(text).name if ":" in text else text


def _settings(parameter: tuple[str, ...], per_subject: bool, **values: Any) -> GallerySettings:
    given = pairs("--parameter", parameter)
    for name, value in given.items():
        if not value.isdecimal() or name in ("key", "dimension", "scheme", "model", "center", "per_subject"):
            raise click.UsageError(f"--parameter takes a scheme's whole number, as m=256; received {name!r}")
    parameters = {name: int(value) for name, value in given.items()}
    return GallerySettings(parameters=parameters, per_subject=per_subject or None, **values)


with_settings = bundle(
    "settings",
    _settings,
    click.option(
        "--scheme",
        type=_scheme_name,
        metavar="NAME",
        help="biohash (unless given), iom-grp, iom-urp, sign or external; or a plug-in as module:Class.",
    ),
    click.option("--bits", type=int, help="The width of a biohash (2048 unless given) or external template."),
    click.option(
        "--symbol-bits", type=click.IntRange(1), help="The width of an external template's symbols."
    ),
    click.option("--parameter", metavar="NAME=N", multiple=True, help="One of the scheme's, as m=256."),
    click.option("--model", metavar="NAME", help="Names the face model, or the maker of external templates."),
    click.option("--per-subject", is_flag=True, help="Each subject has a secret of their own."),
)
no_center_option = click.option("--no-center", is_flag=True, help="Do not remove an offset that all share.")
with_indexes = bundle(
    "indexes",
    dict,
    click.option(
        "--pattern-bits",
        type=click.IntRange(1, limits.PATTERN_BITS_MAX),
        default=4,
        show_default=True,
        help="The length of the patterns that name the bins.",
    ),
    click.option("--tree", is_flag=True, help="Build the tree, which about doubles the gallery's size."),
)


@dataclass(frozen=True)
class Threshold:
    threshold: int | None = None
    cosine_similarity: float | None = None
    cosine_distance: float | None = None
    euclidean_distance: float | None = None
    embedding_length: float | None = None

    def __post_init__(self) -> None:
        given = self.threshold, self.cosine_similarity, self.cosine_distance, self.euclidean_distance
        if sum(value is not None for value in given) > 1:
            raise click.UsageError(
                "give one of --threshold, --cosine-similarity, --cosine-distance and --euclidean-distance"
            )
        if self.embedding_length is not None and self.euclidean_distance is None:
            raise click.UsageError("--embedding-length goes with --euclidean-distance")

    @property
    def is_in_models_units(self) -> bool:
        return (self.cosine_similarity, self.cosine_distance, self.euclidean_distance) != (None, None, None)

    def distance(self, keys: Keys, format: TemplateFormat, sample: Sample | None = None) -> int | None:
        """The model's own threshold needs the key, since the centre is encrypted under it."""
        if not self.is_in_models_units:
            return self.threshold
        length = sample.length if sample and self.embedding_length is None else self.embedding_length
        similarity = similarity_of(
            self.cosine_similarity, self.cosine_distance, self.euclidean_distance, length
        )
        if sample and sample.has_offset:  # Even if it is not removed.
            require_above_strangers(similarity, sample.offset.shared)
        return keys.protector([format]).threshold(cosine_similarity=similarity)


class _Distance(click.IntRange):
    name = "integer"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if "." in str(value):
            self.fail(f"{value} is no whole number; for a face model's threshold, give --cosine-similarity")
        return super().convert(value, param, ctx)


with_threshold = bundle(
    "threshold",
    Threshold,
    click.option("--threshold", type=_Distance(0), help="The largest template distance that matches."),
    click.option("--cosine-similarity", type=float, help="Or the model's least similarity that matches."),
    click.option("--cosine-distance", type=float, help="Or its largest cosine distance."),
    click.option("--euclidean-distance", type=float, help="Or its largest Euclidean distance."),
    click.option(
        "--embedding-length", type=float, help="The mean length of its embeddings, if no file shows it."
    ),
)
