"""Filling the gaps between the template's small objects.

Python puts a new object in the first gap of its size. The gaps are scattered, so a fork would copy a page for nearly
every object that it makes. With them filled, its objects lie side by side.
"""

from __future__ import annotations

import ctypes
import os
import sys

_python = ctypes.PyDLL(None)
_allocate, _free = _python.PyObject_Malloc, _python.PyObject_Free
_allocate.argtypes, _allocate.restype = (ctypes.c_size_t,), ctypes.c_size_t
_free.argtypes, _free.restype = (ctypes.c_size_t,), None
#: The sizes that Python's allocator serves, from pools of one size each.
_SIZES, _POOL = range(16, 513, 16), 2**14
#: With another allocator, there may never be a whole pool.
_MOST_BYTES = 2**22


def fill() -> None:
    """It takes no more memory, since the gaps are in pages that are in use."""
    # Other allocators pad each block, so no pool would ever look whole.
    if sys.flags.dev_mode or os.environ.get("PYTHONMALLOC", "") not in ("", "default", "pymalloc"):
        return
    # Not a list, whose numbers would take gaps themselves and then leave them.
    blocks = (ctypes.c_size_t * (_POOL // _SIZES[0]))()
    for size in _SIZES:
        count = 0
        for _ in range(_MOST_BYTES // size):
            address = _allocate(size)
            count = count if address // _POOL == blocks[0] // _POOL else 0
            blocks[count] = address
            count += 1
            # Python takes an empty pool only when there are no gaps.
            if count * size > _POOL * 0.85:
                break
        for position in range(count):
            _free(blocks[position])
