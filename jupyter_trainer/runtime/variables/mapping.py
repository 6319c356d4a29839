"""Gives a rank a large array without reading it: its chunks are mapped, and copied only where the cell writes.

The ranks of a node then share one copy, and the system knows which pages may have changed.
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from pathlib import Path

_MAP_FIXED = 0x10
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20
"""These flags are in the last byte of a page's entry in /proc/self/pagemap."""
_IS_COPY = bytes(bool(flags & _SWAPPED or (flags & _PRESENT and not flags & _OF_FILE)) for flags in range(256))


def map_files(paths: Sequence[Path], size: int) -> mmap.mmap | None:
    """Map those files end to end as private, writable memory. Return None where that cannot be done."""
    if sys.platform != "linux" or sys.byteorder != "little":
        return None
    place = ctypes.CDLL(None).mmap
    place.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    place.restype = ctypes.c_void_p
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    address = address_of(memory)
    end, access = address + size, mmap.PROT_READ | mmap.PROT_WRITE
    for path in paths:
        with path.open("rb") as file:
            length = file.seek(0, 2)
            if (
                address + length > end
                or place(address, length, access, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), 0) != address
            ):
                return None
        address += length
    return memory if address == end else None


def address_of(memory: bytearray | memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def is_untouched(mapped: memoryview) -> bool:
    """Tell whether it is certain that nothing has been written to this part of `map_files`."""
    pages = -(-len(mapped) // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            table.seek(address_of(mapped) // mmap.PAGESIZE * 8)
            flags = table.read(pages * 8)[7::8]
    except OSError:
        return False
    # A sandbox may show an empty table, so at least one page must be known as the file's.
    return len(flags) == pages and 1 not in flags.translate(_IS_COPY) and any(flags)
