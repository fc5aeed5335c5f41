"""What a column's heading, or a key, says about its cells. Case, spaces and underscores do not count."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from veildex.errors import InputFileError

OUTER = "outer."  # before the name of a JSON field that lies outside the record with the embedding
ONLY_KEY = OUTER + "only key"  # the key of an object with one member: a subject, or just a wrapper

_PERSON = "subject|label|identity|identitie|person|user|employee|student|member|speaker|customer|patient"
_FILE = "file|filename|filepath|path|image|img|photo|picture|url"
_PATTERNS = {
    "embedding": r"(known)?(face)?(embedding|emb|encoding|vector|vec|feature|feat|descriptor"
    r"|representation|rep|template)s?",
    "subject": rf"(known)?(face)?({_PERSON}|(full)?name)s?(id|name)?s?|ids?|key",
    "row id": r"ids?|key",  # may number the rows or the photographs, not the people
    "class names": r"(class|target|label)names|classes",
    "geometry": r"(face|facial|bounding|left|right)?(b?box(es)?|area|eye|kps|landmark.*|pose|shape|size)",
    "class numbers": r"labels?|targets?|y",
    "index": r"|index|unnamed\d+|indexlevel\d+",
    "file": rf"({_FILE})s?({_FILE}|name|id)?s?",
    "wrapper": r"data|database|db|employees|faces?|gallery|items|output|people|persons|points|records"
    r"|results?|rows|staff|students|subjects|users|values",
}
_MEANINGS = {meaning: re.compile(pattern) for meaning, pattern in _PATTERNS.items()}
# Words for what is never a person's id. A word that is missing here costs a question, not a wrong subject.
_DETAIL = re.compile(
    rf"({_FILE}|age|area|b?box|camera|city|comment|confidence|count|country|created|date|day|department|dept"
    r"|description|detector|device|dim|dimension|frame|gender|group|height|kps|landmark|location|mean|model"
    r"|note|pose|quality|remark|role|score|sex|shape|site|size|split|status|std|team|threshold|time"
    r"|timestamp|type|updated|version|width|[xywh])s?"
)
_BETWEEN_PARTS = re.compile(r"[./](?=[^\W\d])")
_NUMBERED = re.compile(r"(.*?)(\d+)\W?")


def last_part(heading: str) -> str:
    """`name` for the nested field `payload.name`, or the HDF5 array `faces/name`."""
    return _BETWEEN_PARTS.split(heading)[-1]


def means(meaning: str, heading: str, *, whole: bool = False) -> bool:
    """A key that may be a subject, as `a.name` may, is judged `whole`."""
    return _MEANINGS[meaning].fullmatch(_letters_and_digits(heading, whole)) is not None


@lru_cache(1 << 16)
def _letters_and_digits(heading: str, whole: bool) -> str:
    if heading.isalnum():
        return heading.lower()
    is_hdf5_path = heading.startswith("/")
    return re.sub(r"[\W_]", "", heading if whole and not is_hdf5_path else last_part(heading)).lower()


@lru_cache(1 << 16)
def is_detail(heading: str) -> bool:
    """True for `camera_id` and `filePath`, but not for `team_member`."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", heading)]
    about_a_person = any(re.fullmatch(f"({_PERSON})s?", word) for word in words)
    return not about_a_person and any(map(_DETAIL.fullmatch, words))


def is_called(heading: str, name: str) -> bool:
    return name.casefold() in (heading.casefold(), last_part(heading).casefold())


def names_values(heading: str, embedding_columns: Sequence[str]) -> bool:
    if embedding_columns:
        return any(is_called(heading, name) for name in embedding_columns)
    return means("embedding", heading, whole=True)


def refuse_if_a_name(file: str, key: str, others_as_long: Iterable[str]) -> None:
    """`Rep` beside `Ann`, with as many values, may be a person and not the embedding's field."""
    if any(other != key and other[:1].isupper() for other in others_as_long):
        raise InputFileError(
            f"{file}: {key!r} could be the embedding's field or one more subject; give --embedding-columns "
            f"{key} for the first, or --subjects-from keys for the second"
        )


def numbered_runs(headings: dict[int, str]) -> list[list[tuple[int, int]]]:
    """Each family such as e1, e2, e3, as sorted pairs of the heading's number and the column's index."""
    families = defaultdict(list)
    for index, heading in headings.items():
        if match := _NUMBERED.fullmatch(heading):
            families[match[1].casefold()].append((int(match[2]), index))
    return [sorted(family) for family in families.values() if len(family) > 2]


def counts_up(texts: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2... or 1, 2, 3..., as pandas and JavaScript name values."""
    start = int(texts[0]) if len(texts) > 2 and texts[0] in ("0", "1") else None
    return start is not None and all(text == str(number) for number, text in enumerate(texts, start))
