"""Turn what a caller gives as a probe into templates of a gallery's live formats, and explain a mismatch."""

from collections.abc import Sequence

from veildex.errors import FormatMismatchError, InvalidInputError
from veildex.keyring import Capture
from veildex.templates import TemplateFormat, Templates

Probe = Templates | Sequence[Templates] | Capture


def templates_by_format(probe: Probe, formats: Sequence[TemplateFormat]) -> Sequence[Templates]:
    """The same captures in one or more formats. Only a key ring's capture needs `formats`."""
    if isinstance(probe, Templates):
        return (probe,)
    if isinstance(probe, Capture):
        return probe.templates(formats)
    is_list = isinstance(probe, list | tuple) and len(probe) > 0
    if not is_list or not all(isinstance(templates, Templates) for templates in probe):
        raise InvalidInputError(
            f"expected Templates, received {type(probe).__name__}; use a Protector's protect or probe"
        )
    if len({templates.format.id for templates in probe}) < len(probe):
        raise InvalidInputError(
            "a list holds one Templates for each format; join others with Templates.concatenate"
        )
    lengths = [len(templates) for templates in probe]
    if len(set(lengths)) > 1:
        raise InvalidInputError(f"each format needs as many templates, received {lengths}")
    return probe


def newest_format(formats: Sequence[TemplateFormat]) -> Sequence[TemplateFormat]:
    return formats[-1:]


def formats_of_newest_model(formats: Sequence[TemplateFormat]) -> Sequence[TemplateFormat]:
    """Those that can be made from the same embeddings as the newest."""
    newest = formats[-1]
    return [each for each in formats if (each.model, each.dimension) == (newest.model, newest.dimension)]


def explained(
    error: FormatMismatchError, live: Sequence[TemplateFormat], sent: Sequence[TemplateFormat]
) -> FormatMismatchError:
    """The server sees only a format's id, so it is for the client to say what differs."""
    unexpected = [format for format in sent if format not in live]
    missing = [format for format in live if format not in sent]
    if unexpected and missing:
        return FormatMismatchError(f"{error}: {missing[-1].differences(unexpected[0])}")
    return error
