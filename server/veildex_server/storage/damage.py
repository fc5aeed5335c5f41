"""Say what is wrong with stored data. A reader raises the predicate, and its caller names the thing."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from veildex.errors import DamageError


def require(holds: object, problem: str = "is malformed") -> None:
    if not holds:
        raise DamageError(problem)


@contextmanager
def naming(what: str) -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise DamageError(f"{what} {error}") from None
    except FileNotFoundError:
        raise DamageError(f"{what} is missing") from None
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        raise DamageError(f"{what} is malformed") from None
    except OSError as error:
        if error.errno != errno.EIO:  # Too many open files, say, is no fault of this one.
            raise
        raise DamageError(f"{what} cannot be read") from None
