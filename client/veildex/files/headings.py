"""What a column's heading, or a key, says about its cells. Case, spaces and underscores do not count."""

import re
from collections.abc import Sequence
from functools import lru_cache

OUTER = "outer."  # before the name of a JSON field that lies outside the record with the embedding
ONLY_KEY = OUTER + "only key"  # the key of an object with one member: a subject, or just a wrapper

_PERSON = "subject|label|identity|identitie|person|user|employee|student|member|speaker|customer|patient"
_FILE = "file|filename|filepath|path|image|img|photo|picture|url"
_MEANINGS = {
    "embedding": r"(known)?(face)?(embedding|emb|encoding|vector|vec|feature|feat|descriptor"
    r"|representation|rep|template)s?",
    "subject": rf"(known)?(face)?({_PERSON}|(full)?name)s?(id|name)?s?|ids?|key",
    "row id": r"ids?|key",
    "class names": r"(class|target|label)names|classes",
    "geometry": r"(face|facial|bounding|left|right)?(b?box(es)?|area|eye|kps|landmark.*|pose|shape|size)",
    "index": r"|index|unnamed\d+|indexlevel\d+",
    "file": rf"({_FILE})s?({_FILE}|name|id)?s?",
    "wrapper": r"arr\d+|data|database|db|faces?|gallery|items|mean|output|people|points|records|results?"
    r"|rows|staff|values|x|y",
}
# Words for what is never a person's id. A word that is missing here costs a question, not a wrong subject.
_DETAIL = re.compile(
    rf"({_FILE}|age|area|b?box|camera|city|comment|confidence|count|country|created|date|day|department|dept"
    r"|description|detector|device|dim|dimension|frame|gender|group|height|kps|landmark|location|mean|model"
    r"|note|pose|quality|remark|role|score|sex|shape|site|size|split|status|std|team|threshold|time"
    r"|timestamp|type|updated|version|width|[xywh])s?"
)


def last_part(heading: str) -> str:
    """`name` for the nested field `payload.name`, or the HDF5 array `faces/name`."""
    return re.split(r"[./](?=[^\W\d])", heading)[-1]


@lru_cache(1 << 16)
def means(meaning: str, heading: str, *, whole: bool = False) -> bool:
    """A key that may be a subject, as `a.name` may, is judged `whole`."""
    letters = heading if heading.isalnum() else re.sub(r"[\W_]", "", heading if whole else last_part(heading))
    return re.fullmatch(_MEANINGS[meaning], letters.lower()) is not None


def is_detail(heading: str) -> bool:
    """True for `camera_id` and `filePath`, but not for `team_member`."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", heading)]
    return any(map(_DETAIL.fullmatch, words)) and not any(re.fullmatch(f"({_PERSON})s?", w) for w in words)


def is_field(key: str) -> bool:
    """Whether this key is surely no person's name."""
    return any(means(meaning, key, whole=True) for meaning in ("wrapper", "embedding", "subject"))


def is_called(heading: str, name: str) -> bool:
    return name.casefold() in (heading.casefold(), last_part(heading).casefold())


def counts_up(texts: Sequence[str]) -> bool:
    """Whether these are 0, 1, 2... or 1, 2, 3..., as pandas and JavaScript name values."""
    start = int(texts[0]) if len(texts) > 2 and texts[0] in ("0", "1") else None
    return start is not None and all(text == str(number) for number, text in enumerate(texts, start))
