"""What a command's FILE arguments hold, be it embeddings, templates or photographs, as batches of rows."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import click

from veildex import FaceModel, TemplateFormat
from veildex.errors import InputFileError
from veildex.files import Batch, Layout, read_batches
from veildex.files.exports import checked
from veildex.files.photographs import Listing, list_photographs
from veildex.photos.model import Choice
from veildex_tools.cli import photographs, pooling
from veildex_tools.cli.keys import Keys
from veildex_tools.cli.options import Decorator, bundle
from veildex_tools.cli.output import counted, say
from veildex_tools.cli.reading import layout_options
from veildex_tools.cli.unusable import Unusable

# The formats of the gallery that the rows are for, if it exists. They are fetched only where they matter.
Formats = Callable[[], Sequence[TemplateFormat]]


@dataclass(frozen=True)
class Inputs:
    layout: Layout
    face_model: str | None = None
    faces: Choice | None = None
    pool: bool = False
    unusable: Unusable = field(default_factory=Unusable)
    for_calibration: bool = False  # Its probes must show who is who.

    def __post_init__(self) -> None:
        if self.pool and self.faces == "all":
            raise click.UsageError("give either --pool or --faces all")

    def read(
        self, files: Sequence[str], formats: Formats = tuple, keys: Keys | None = None, *, live: bool = False
    ) -> tuple[Batch, Iterator[Batch]]:
        """The first batch, which shows what the files hold, and all the batches.

        Without --face-model, photographs get the gallery's model. With `keys` the rows are to be protected
        in one of its formats, so any other model is refused.
        """
        listing = list_photographs(files)
        if not (listing.photographs or listing.others) and all(map(os.path.isdir, files)):
            raise InputFileError(f"{files[0]}: the folder has no photographs, and no files of embeddings")
        if self._are_photographs(listing):
            to_enrol = keys is not None and not (self.for_calibration or self.pool)  # A pool checks itself.
            batches = self._photographs(listing, self._model(formats(), keys), to_enrol)
        else:
            batches = self._rows(files, listing, live)
        if self.pool:
            protector = keys.protector(held) if keys and (held := formats()) else None
            # A door would refuse a mixed pool too, so a calibration does without it.
            unusable = Unusable(skip=True) if self.for_calibration else self.unusable
            batches = pooling.pooled(batches, protector, unusable)
        first = next(batches)
        return first, chain([first], batches)

    def _are_photographs(self, listing: Listing) -> bool:
        """Images are passed over where they lie beside files of embeddings, unless an option is for them."""
        named = [file for file, given in listing.photographs.items() if file == given]
        if listing.photographs and not listing.others:
            return True
        if listing.photographs and (self.face_model or self.faces):
            others = counted(len(listing.others), "other file")
            say(f"Reading only the photographs, and not {others}, such as {listing.others[0]}.")
            return True
        if named:
            raise InputFileError(
                f"expected either photographs or other files, received {named[0]} and {listing.others[0]}; "
                "--faces one reads just the photographs"
            )
        return False

    def _model(self, formats: Sequence[TemplateFormat], keys: Keys | None) -> FaceModel:
        if not formats:
            return FaceModel.load(self.face_model)
        format = keys.protector(formats).format if keys else formats[-1]
        model = FaceModel.load(self.face_model) if self.face_model else FaceModel.for_format(format)
        if keys:
            model.check(format)
        return model

    def _photographs(self, listing: Listing, model: FaceModel, to_enrol: bool) -> Iterator[Batch]:
        layout = self.layout
        if self.for_calibration:
            layout = replace(layout, probes=False)
        elif self.pool and layout.probes:  # A probe's frames are those in one folder.
            layout = replace(layout, subjects_from=layout.subjects_from or "folder")
        faces = self.faces or "one"
        batch = photographs.read(listing.photographs, layout, model, faces, self.unusable, to_enrol=to_enrol)
        return iter([batch]) if self.layout.probes or layout.skip_export_checks else checked([batch])

    def _rows(self, files: Sequence[str], listing: Listing, live: bool) -> Iterator[Batch]:
        try:
            for batch in read_batches(files, self.layout, live=live):
                is_lone_frame = batch.subjects_source == "the files' names" and not self.layout.subjects_from
                unlabelled = self.pool and is_lone_frame and not self.layout.labels_required
                yield replace(batch, subjects=None) if unlabelled else batch
        except InputFileError as error:
            if not listing.photographs:
                raise
            count = counted(len(listing.photographs), "photograph")
            raise InputFileError(f"{error}. To read just the {count} there, give --faces one") from None


_face_model_option = click.option(
    "--face-model",
    metavar="NAME|FOLDER",
    help="For photographs: sface, auraface or a model's folder. The gallery's by default, or else sface.",
)


def with_inputs(
    *,
    labelled: bool = False,
    templates: bool = False,
    details: bool = False,
    pool: str = "",
    crowds: bool = False,
) -> Decorator:
    """Give a command `inputs`. `pool` is the help of --pool, if it has that, and `crowds` allows --faces all.

    The other arguments are those of `layout_options`.
    """
    make_layout, options = layout_options(labelled=labelled, templates=templates, details=details)
    choices = ["one", "largest", *(["all"] if crowds else [])]
    own = [
        _face_model_option,
        click.option(
            "--faces", type=click.Choice(choices), help="Which to take. By default there must be one."
        ),
        click.option("--skip-unusable", is_flag=True, help="Name unusable photographs or pools, and go on."),
        *([click.option("--pool", is_flag=True, help=pool)] if pool else []),
    ]

    def build(
        face_model: str | None, faces: Choice | None, skip_unusable: bool, pool: bool = False, **layout: Any
    ) -> Inputs:
        return Inputs(make_layout(**layout), face_model, faces, pool, Unusable(skip_unusable))

    return bundle("inputs", build, *own, *options)
