"""Bounds on a rule file, far above real use, so that a refusal is quick."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

FILE_BYTES = 64 * 2**20
NESTING = 500
HELPER_DEPTH = 1_000
COLUMNS = 1_000_000
TABLE_ROWS = 20_000_000
# Unfolding helpers may take this many steps, plus one for each character of the file.
EXPANSION_STEPS = 500_000


@contextmanager
def room_to_compile() -> Iterator[None]:
    """Allow the recursion that the limits above imply, and pause the cycle collector.

    Compiling makes millions of small objects and no cycles, so collecting only costs time.
    """
    depth, collecting = sys.getrecursionlimit(), gc.isenabled()
    sys.setrecursionlimit(max(depth, 15 * HELPER_DEPTH))
    gc.disable()
    try:
        yield
    finally:
        sys.setrecursionlimit(depth)
        if collecting:
            gc.enable()
