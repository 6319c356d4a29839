"""Names chunks by SHA-256 as a job does, but knows again those that this process has named, several times as fast."""

import os

from xxhash import xxh3_128_digest

from ...runtime.variables.store import digest

_MOST_NAMES = 100_000
_seed = int.from_bytes(os.urandom(8))
_names: dict[bytes, str] = {}


def name_of(chunk: memoryview) -> str:
    fingerprint = xxh3_128_digest(chunk, _seed)
    if not (name := _names.get(fingerprint)):
        if len(_names) >= _MOST_NAMES:
            _names.clear()
        name = _names[fingerprint] = digest(chunk)
    return name
