"""Before a renewal or a replacement, check that each new template is of the person that it is labelled as.

Where a new capture can be compared with the subject's stored templates, it is. A renewal without the old
key allows no such comparison, and `resemblance` looks at who resembles whom instead.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from veildex.errors import UnsafeChangeError
from veildex_server.engine import editing, lookup, resemblance, sampling
from veildex_server.engine.first_people import FORCE
from veildex_server.engine.probes import Probes
from veildex_server.engine.values import CallerCheck, Mode, Pair
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Searcher
from veildex_server.kernels.jit import Words
from veildex_server.storage.rows import StoredRows
from veildex_server.storage.state import Gallery, Selection

_STORED_TEMPLATES_MAX = 16  # of one subject, for the first comparison
_SEARCHED_ROWS_MAX = 256
_NAMED_MAX = 5
# Real captures fail, and real data sets have a wrong label or two, so a few odd rows prove nothing.
_MISTAKEN_SHARE_MAX = 0.02
_UNLIKE_SHARE_MAX, _UNLIKE_SUBJECTS_MAX = 0.25, 30
_THRESHOLD_OVER_STRANGERS = 0.6  # stands in for a threshold, in a gallery that has none


def _refusal(gallery: Gallery, finding: str, examples: Sequence[str]) -> UnsafeChangeError:
    examples = list(dict.fromkeys(examples))  # A subject may have several rows.
    listed = "; ".join(examples[:_NAMED_MAX]) + ("; and more" if len(examples) > _NAMED_MAX else "")
    return UnsafeChangeError(
        f"the labels do not agree with gallery {gallery.name!r}: {finding} ({listed}). Nothing was changed; "
        f"check that the labels are in step with the embeddings. {FORCE}"
    )


def _swaps(pairs: Sequence[tuple[str, str]]) -> list[str]:
    return [f"the row labelled {label!r} looks like {other!r}" for label, other in pairs]


def _bounds(gallery: Gallery, index: int) -> tuple[int, int]:
    """A collection's threshold or a stand-in, and the distance past which there is hardly a mate."""
    collection, threshold = gallery.collections[index], gallery.thresholds[index]
    people = sampling.one_each(sampling.some_rows(collection, 128))
    if len(people.words) < 2:
        return collection.format.symbols, collection.format.symbols
    typical = sampling.StrangerDistances.among(people, collection.format.symbol_bits).median
    threshold = int(_THRESHOLD_OVER_STRANGERS * typical) if threshold is None else threshold
    # Many mates lie beyond the threshold, and hardly any half way from there to the strangers.
    return threshold, max(threshold, int(threshold + typical) // 2)


def _compare(
    searcher: Searcher,
    gallery: Gallery,
    rows: StoredRows,
    words: Words,
    stored: Sequence[Selection],
    check_caller: CallerCheck,
) -> None:
    """`words` are the rows' captures in the format of `stored`, which are their subjects' templates."""
    index = stored[0].collection
    collection = gallery.collections[index]
    symbol_bits = collection.format.symbol_bits
    held = sampling.OwnedWords.of(stored, _STORED_TEMPLATES_MAX)
    to_own = held.distances_from(rows.subjects.codes, words, symbol_bits)
    threshold = gallery.thresholds[index]
    if threshold is not None and to_own.max() <= threshold:
        return
    threshold, mate_limit = _bounds(gallery, index)
    unlike = np.flatnonzero(to_own > mate_limit)
    if not len(unlike):
        return

    searched = unlike[sampling.some_of(len(unlike), _SEARCHED_ROWS_MAX)]
    question, probes = Question(1, audience=lookup.EVERYONE), {index: Probes(words[searched])}
    within = [threshold] * len(gallery.collections)
    found = lookup.search_all(searcher, gallery, probes, question, within, check_caller)
    mistaken, is_certain = [], False
    for row, hits in zip(searched.tolist(), found, strict=True):
        if hits and hits[0].subject != rows.subjects[row]:
            mistaken.append((rows.subjects[row], hits[0].subject))
            is_certain |= hits[0].distance == 0
    compared, estimate = int(np.count_nonzero(to_own >= 0)), len(mistaken) * len(unlike) // len(searched)
    if is_certain or estimate > _MISTAKEN_SHARE_MAX * compared:
        finding = f"about {estimate:,} of {compared:,} rows match another subject and not their own"
        raise _refusal(gallery, finding, _swaps(mistaken))
    unlike_subjects = len(np.unique(rows.subjects.codes[unlike]))
    if unlike_subjects > _UNLIKE_SUBJECTS_MAX and len(unlike) > _UNLIKE_SHARE_MAX * compared:
        finding = f"{len(unlike):,} of {compared:,} rows are no more like their subject than a stranger is"
        raise _refusal(gallery, finding, [repr(rows.subjects[row]) for row in searched.tolist()])


def check(
    searcher: Searcher,
    gallery: Gallery,
    rows: StoredRows,
    old_words: Words | None,
    mode: Mode,
    check_caller: CallerCheck,
) -> None:
    """`rows` have the newest format. `old_words` are the same captures in the old format of a renewal."""
    if any(collection.format.per_subject for collection in gallery.collections):
        return  # Under a new secret a face is meant to look like a stranger's.
    found, newest = gallery.find(rows.subjects), len(gallery.collections) - 1
    in_newest = [each for each in found if each.collection == newest]
    in_old = [each for each in found if each.collection != newest]
    if in_newest and mode == Mode.REPLACE:
        _compare(searcher, gallery, rows, rows.words(), in_newest, check_caller)
    if in_old and old_words is not None:
        _compare(searcher, gallery, rows, old_words, in_old, check_caller)
    elif in_old:
        mismatch = resemblance.mismatch(
            gallery.collections[0], gallery.collections[1], rows, in_old, check_caller
        )
        if mismatch and mismatch.swaps:
            finding = "some rows resemble the other subjects as somebody else did, and not as their own did"
            raise _refusal(gallery, finding, _swaps(mismatch.swaps))
        if mismatch:
            finding = "who resembles whom among the new templates has nothing to do with the old"
            raise _refusal(gallery, finding, [repr(subject) for subject in mismatch.subjects])


def require_alike(gallery: Gallery, pairs: Sequence[Pair], check_caller: CallerCheck) -> None:
    """Of subjects who are to be merged. Those with no templates of one format are passed over."""
    bounds = cache(partial(_bounds, gallery))
    for first, second in pairs:
        check_caller()
        ours, theirs = gallery.find(editing.ranked([first])), gallery.find(editing.ranked([second]))
        are_alike = [
            sampling.distance_matrix(
                a.words, b.words, gallery.collections[a.collection].format.symbol_bits
            ).min()
            <= bounds(a.collection)[1]
            for a in ours
            for b in theirs
            if a.collection == b.collection
        ]
        if are_alike and not any(are_alike):
            raise UnsafeChangeError(
                f"{first!r} and {second!r} are no more alike than strangers in gallery {gallery.name!r}; "
                f"nothing was changed. The pairs may be of another gallery, or their ids changed. {FORCE}"
            )
