"""Reads the scalars in a folder's TensorBoard event files, while those grow."""

import struct
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from ..runtime.protocol import event_files

_HEAD, _CHECKSUM_BYTES = struct.Struct("<Q4x"), 4
_LARGEST_SCALAR_BYTES = 1 << 16


class ScalarReader:
    """TensorBoard's own loader would bring TensorFlow into the kernel, so only its messages are used."""

    def __init__(self, logdir: Path) -> None:
        self._logdir = logdir
        self.offsets: dict[str, int] = {}
        self.scalar_tags: set[tuple[str, str]] = set()

    def read(self) -> Iterator[tuple[str, str, int, float]]:
        """Return the run, tag, step and value of each since the last call. Raises `ImportError` without TensorBoard."""
        for name, size in sorted(event_files.sizes(self._logdir).items()):
            if size > self.offsets.get(name, 0):
                yield from self._scalars(name, size)

    def _scalars(self, name: str, size: int) -> Iterator[tuple[str, str, int, float]]:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event

        run = "/".join(PurePosixPath(name).parent.parts)
        for data in self._records(name, size):
            try:
                event = Event.FromString(data)
            except DecodeError:
                continue
            for value in event.summary.value:
                # Only the first of a tag's values says which plug-in it is for.
                if value.metadata.plugin_data.plugin_name == "scalars":
                    self.scalar_tags.add((run, value.tag))
                if value.HasField("simple_value"):
                    yield run, value.tag, event.step, value.simple_value
                elif (run, value.tag) in self.scalar_tags and (number := _number(value.tensor)) is not None:
                    yield run, value.tag, event.step, number

    def _records(self, name: str, size: int) -> Iterator[bytes]:
        """Read an event file's new records: each a length, a checksum, the data and a checksum. Images are skipped."""
        with (self._logdir / name).open("rb") as file:
            while (start := file.seek(self.offsets.get(name, 0))) + _HEAD.size <= size:
                (length,) = _HEAD.unpack(file.read(_HEAD.size))
                if (end := start + _HEAD.size + length + _CHECKSUM_BYTES) > size:
                    return
                self.offsets[name] = end
                if length <= _LARGEST_SCALAR_BYTES:
                    yield file.read(length)


def _number(tensor: Any) -> float | None:
    if packing := {4: "<f", 8: "<d"}.get(len(tensor.tensor_content)):
        return float(struct.unpack(packing, tensor.tensor_content)[0])
    return next(iter([*tensor.float_val, *tensor.double_val]), None)
