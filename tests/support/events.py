"""Cells that write TensorBoard's event files, in an image that lacks TensorBoard."""

import io

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter


def scalar(tag, step, value):
    """Its bytes in an event file."""
    data = io.BytesIO()
    event = Event(wall_time=1e9 + step, step=step, summary={"value": [{"tag": tag, "simple_value": value}]})
    RecordWriter(data).write(event.SerializeToString())
    return data.getvalue()


WRITE = """
import os, time
from jupyter_trainer import this_job
def write(data):
    (this_job.logdir / f"r{this_job.rank}").mkdir(exist_ok=True)
    with open(this_job.logdir / f"r{this_job.rank}/events.out.tfevents.1.host", "ab") as file:
        file.write(data)
"""
