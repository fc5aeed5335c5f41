"""Threads for the work that would hold up the event loop, and the way that a call waits for them."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Pending(asyncio.Future[T]):
    """Work that another thread is doing, and that therefore cannot be taken back.

    Cancelling the task that awaits this only calls `abandon`. The task is cancelled once the work has
    ended, so it never tidies up under a thread that is still running, and learns of a write that was made.
    """

    def __init__(self, abandon: Callable[[], None]) -> None:
        super().__init__()
        self._abandon = abandon

    def cancel(self, msg: Any = None) -> bool:
        self._abandon()
        return False

    def settle(self, work: Callable[[], T]) -> None:
        """Do the work on this thread, which is not the loop's, and pass on its result or its error."""
        try:
            result = work()
        except Exception as error:
            self.get_loop().call_soon_threadsafe(self.set_exception, error)
        else:
            self.get_loop().call_soon_threadsafe(self.set_result, result)


class Lane:
    """A fixed number of threads. All start at once, so that a limit on threads cannot strike later."""

    def __init__(self, name: str, threads: int) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads = [threading.Thread(target=self._run, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def _run(self) -> None:
        while self._do_one():
            pass

    def _do_one(self) -> bool:
        """A method of its own, so that an idle thread keeps nothing of its last job."""
        job = self._jobs.get()
        if job:
            job()
        return job is not None

    def run(self, work: Callable[[], T], abandon: Callable[[], None]) -> Pending[T]:
        pending = Pending[T](abandon)
        self._jobs.put(lambda: pending.settle(work))
        return pending

    def close(self) -> None:
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()
