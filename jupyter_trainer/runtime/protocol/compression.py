"""Compresses a sync's pieces, but only in time that would otherwise be spent waiting for a slow link."""

import time
import zlib

from .wire import Channel, Message

_FAST_BYTES_PER_S = 40e6
"""A link that takes more is as fast as zlib is on weights."""
_MOST_SPARE_S = 1
_SAMPLE_BYTES = 16 << 10
_WORTHWHILE = 0.85
"""Token ids shrink to a quarter and bfloat16 weights to 0.8, but float32 weights only to 0.93."""


class PieceSender:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._spare_s = 0.0

    def send(self, piece: bytes) -> None:
        began = time.monotonic()
        is_compressed = self._spare_s > 0 and _shrinks(piece)
        body = zlib.compress(piece, 1) if is_compressed else piece
        ready = time.monotonic()
        self._channel.send({"is_compressed": True} if is_compressed else {}, body)
        waited_s = time.monotonic() - ready - (0 if is_compressed else len(body) / _FAST_BYTES_PER_S)
        self._spare_s = min(max(self._spare_s + waited_s - (ready - began), 0), _MOST_SPARE_S)


def _shrinks(piece: bytes) -> bool:
    sample = piece[len(piece) // 2 : len(piece) // 2 + _SAMPLE_BYTES]
    return len(zlib.compress(sample, 1)) < _WORTHWHILE * len(sample)


def receive_piece(channel: Channel) -> tuple[Message, bytes]:
    header, body = channel.receive()
    return header, zlib.decompress(body) if header.get("is_compressed") else body
