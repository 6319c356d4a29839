"""A rank's questions about the project's files, which its worker answers in `worker/files/unsent.py`."""

import errno
import os
from contextlib import suppress
from typing import Any

from ...errors import TrainerError
from .. import system
from ..protocol import messages
from ..protocol.wire import Channel, Message
from . import link
from .wrapping import Call

root = ""
"""The project's folder here, with a separator at its end."""
_idle: list[Channel] = []
"""A question has its channel to itself, as a thread or a signal's handler may ask another meanwhile."""
system.after_fork(_idle.clear)


def ask(call: Call, action: str, *, follows: bool = True) -> Message:
    """Ask about the path of a call."""
    return ask_about(action, call.path, call.options.get("dir_fd", call.options.get("src_dir_fd")), follows)


def ask_about(action: str, path: Any, folder: int | None, follows: bool) -> Message:
    """Ask the worker about a path, which may go by the descriptor of a `folder`. Outside the root, it has no answer."""
    try:
        text = os.fsdecode(path)
        if not os.path.isabs(text):
            text = os.path.join(os.getcwd() if folder is None else os.readlink(f"/proc/self/fd/{folder}"), text)
    except (TypeError, OSError):  # It is no path, or has none.
        return {}
    if not path or "\0" in text or not f"{os.path.normpath(text)}/".startswith(root):
        return {}
    try:
        answer = exchange(messages.AboutFile(action, text, follows))
    except OSError as error:
        answer = {"problem": f"The job cannot find out about {text}: {error}."}
    if "problem" in answer:
        raise TrainerError(answer["problem"])  # No OSError, which would pass for a file that is not there.
    if answer.get("is_under_a_file"):
        raise error_for(errno.ENOTDIR, path)
    return answer


def error_for(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def exchange(question: messages.Typed) -> Message:
    try:
        channel = _idle.pop()
    except IndexError:
        channel = Channel(link.dial())
    try:
        channel.send(question.encode() | {"rank": link.rank})
        answer = channel.receive()[0]
    except BaseException:  # After an interrupt, it would give this answer to the next question.
        channel.close()
        raise
    _idle.append(channel)
    return answer


def after_a_miss(call: Call, *, action: str = "read", follows: bool = True) -> Any:
    with suppress(FileNotFoundError):  # The notebook may have it.
        return call.run()
    ask(call, action, follows=follows)
    return call.run()


def before(call: Call, *, action: str, follows: bool = True) -> Any:
    ask(call, action, follows=follows)
    return call.run()


def open_as(call: Call, *, may_create: bool, truncates: bool) -> Any:
    if not may_create:
        return after_a_miss(call)
    if not truncates:
        return before(call, action="read")
    was_there = ask(call, "drop").get("was_there")  # First, or it might arrive in the place of the new one.
    try:
        return call.run()
    except BaseException:
        if was_there:
            ask(call, "restore")
        raise
