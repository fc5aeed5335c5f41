"""What the kernels are written with: their decorators, and the types of their arrays."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
from numba import types
from numpy.typing import NDArray

from veildex import compiling
from veildex.compiling import inline as inline
from veildex.compiling import inner as inner
from veildex.compiling import reads as reads
from veildex.compiling import step as step
from veildex.compiling import writes as writes

Bytes = NDArray[np.uint8]
Codes = NDArray[np.uint32]
Ints = NDArray[np.int64]
Words = NDArray[np.uint64]

kernel = compiling.kernels_of(Path(__file__).parent.glob("*.py"))


INT = types.int64
# Numba turns a mix of signed and unsigned 64-bit integers into a float, so kernels convert first.
signed = cast(Callable[[Any], int], np.int64)
