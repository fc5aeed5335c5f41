"""Import a protection scheme that the command line names, from the current folder or Python's path."""

import importlib
import os
import sys
from types import ModuleType

from veildex import InvalidInputError, Scheme


def import_module(name: str) -> ModuleType:
    """`name` may be followed by :Class."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name.partition(":")[0])
    except (ImportError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"cannot load the scheme {name!r}: {error}; put its module in this folder or on PYTHONPATH"
        ) from None


def load(name: str) -> type[Scheme]:
    """The class that module:Class names."""
    found = getattr(import_module(name), name.partition(":")[2], None)
    if not (isinstance(found, type) and issubclass(found, Scheme) and hasattr(found, "name")):
        raise InvalidInputError(f"expected {name!r} to be a subclass of veildex.Scheme that has a name")
    return found
