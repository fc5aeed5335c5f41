"""Helper threads share a search's work, and have let go of its memory by the time it ends.

The tests hold a thread at the door of the real kernel. Memory that a helper must not touch is made
unreadable, so that a helper that does touch it ends the process.
"""

import threading
import weakref
from dataclasses import replace

import pytest

from search.parts import block_of, collection_of, forbid, guarded
from support import external, random_templates
from veildex_server.index.planner import Question
from veildex_server.index.searcher import Searcher
from veildex_server.kernels import search as kernels
from veildex_server.storage.rows import to_words

WAIT_S = 20
work = kernels.work


class Scene:
    """A searcher with one helper, and a search that is long enough to want it."""

    def __init__(self, folder, random):
        stored = random_templates(random, 20_000, external(512))
        segment = block_of(folder, stored)
        self.planes, self.probes = guarded(segment.block.planes), to_words(stored.bits[:2000])
        segment = replace(segment, block=segment.block._replace(planes=self.planes))
        self.collection, self.searcher = collection_of(stored.format, segment), Searcher(2)

    def search(self, searcher=None):
        answers = (searcher or self.searcher).search(self.collection, Question(3), None, self.probes, None)
        return [answer.hits for answer in answers]


@pytest.fixture
def scene(tmp_path, random):
    scene = Scene(tmp_path, random)
    yield scene
    scene.searcher.close()


def at_the_door(monkeypatch, *, caller, helper):
    """Have each thread call its function in place of the kernel, whose last argument is the thread."""
    monkeypatch.setattr(kernels, "work", lambda *given: (helper if given[-1] else caller)(*given))


def workspace_in(arguments):
    return arguments[3]


def test_a_helper_can_do_all_the_work(scene, monkeypatch):
    alone = scene.search(Searcher(1))
    helped = threading.Event()

    def caller(*arguments):
        assert helped.wait(WAIT_S)
        return work(*arguments)

    at_the_door(monkeypatch, caller=caller, helper=lambda *arguments: work(*arguments) and helped.set())
    assert scene.search() == alone


def test_a_late_helper_keeps_no_segment_alive_and_an_idle_one_no_probe(scene, monkeypatch):
    returned, probes_freed = threading.Event(), threading.Event()
    at_the_door(
        monkeypatch, caller=work, helper=lambda *arguments: returned.wait(WAIT_S) and work(*arguments)
    )
    segment = weakref.ref(scene.collection.segments[0])
    weakref.finalize(scene.probes, probes_freed.set)
    scene.search()
    forbid(scene.planes)
    scene.collection = scene.probes = None
    segment_is_freed = segment() is None
    returned.set()
    assert segment_is_freed
    assert probes_freed.wait(WAIT_S)


def test_a_late_helper_reads_nothing_after_the_search_has_raised(scene, monkeypatch):
    raised, left = threading.Event(), threading.Event()

    def caller(*_):
        raise KeyboardInterrupt

    def helper(*arguments):
        raised.wait(WAIT_S)
        work(*arguments)
        left.set()

    at_the_door(monkeypatch, caller=caller, helper=helper)
    with pytest.raises(KeyboardInterrupt):
        scene.search()
    forbid(scene.planes)
    raised.set()
    assert left.wait(WAIT_S)


def test_a_search_that_raises_waits_for_the_helpers_task(scene, monkeypatch):
    entered, left = threading.Event(), threading.Event()

    def caller(*arguments):
        assert entered.wait(WAIT_S)
        while not workspace_in(arguments)[kernels._CLAIMED]:
            pass
        raise KeyboardInterrupt

    def helper(*arguments):
        entered.set()
        work(*arguments)
        left.set()

    at_the_door(monkeypatch, caller=caller, helper=helper)
    with pytest.raises(KeyboardInterrupt):
        scene.search()
    forbid(scene.planes)
    assert left.wait(WAIT_S)


def test_a_helpers_failure_reaches_the_caller_and_the_next_search_works(scene, monkeypatch):
    alone = scene.search(Searcher(1))
    claimed = threading.Event()

    def caller(*arguments):
        assert claimed.wait(WAIT_S)
        return work(*arguments)

    def helper(*arguments):
        workspace_in(arguments)[[kernels._CLAIMED, kernels._BUSY + 1]] += 1  # as if inside its first task
        claimed.set()
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        at_the_door(patch, caller=caller, helper=helper)
        scene.search()
    assert scene.search() == alone
