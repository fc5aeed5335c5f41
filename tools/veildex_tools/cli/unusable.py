"""What becomes of a command that has photographs, or pools of frames, that it cannot use."""

from collections.abc import Sequence
from dataclasses import dataclass

from veildex.errors import InputFileError
from veildex_tools.cli.output import counted, say


@dataclass
class Unusable:
    """They are all named. Then the command stops, unless it is to `skip` them, or to fail in `finish`."""

    skip: bool = False
    fail_at_finish: bool = False
    _failure: str = ""

    def report(self, problems: Sequence[str], total: int, noun: str) -> None:
        if not problems:
            return
        for problem in problems:
            say(problem)
        share = f"{len(problems):,} of {counted(total, noun)}"
        if len(problems) == total:
            raise InputFileError(f"{share} cannot be used")
        if self.skip:
            return say(f"Skipped {share}.")
        self._failure = f"{share} cannot be used; --skip-unusable goes on without them"
        if not self.fail_at_finish:
            self.finish()

    def finish(self) -> None:
        if self._failure:
            raise InputFileError(self._failure)
