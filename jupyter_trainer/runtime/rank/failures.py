"""An exception that ended a rank, in the two forms that travel: plain JSON, and the object itself."""

import re
import traceback
from typing import Any

from ..limits import MESSAGE_BYTES
from ..variables import exceptions
from ..variables.ledger import Ledger
from ..variables.packing import Packer, UnsendableError
from ..variables.store import Store

_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|remote process exited|Socket closed|Failed to recv")


def describe(error: BaseException) -> dict[str, Any]:
    """Describe the exception well enough to show it where it cannot be unpickled."""
    cls = type(error)
    return {
        "type": cls.__name__,
        "module": cls.__module__,
        "base": exceptions.builtin_base(cls).__name__,
        "message": _message(error)[:100_000],
        "frames": exceptions.frames(error),
        "lost_peer": is_lost_peer(error),
    }


def _message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def is_lost_peer(error: BaseException) -> bool:
    """Tell whether the error is probably the echo of another rank's failure."""
    return isinstance(error, RuntimeError) and bool(_LOST_PEER.search(_message(error)))


def format_traceback(error: BaseException) -> str:
    steps = exceptions.traceback_of(exceptions.frames(error), {})
    return "".join(traceback.format_exception(type(error), error, steps))


def pack(error: BaseException, namespace: dict[str, Any], ledger: Ledger, is_portable: bool) -> bytes:
    """Pack the exception, or else only its class, or else return no bytes."""
    for bare in (False, True):
        packer = Packer(namespace, ledger, is_reply=True, is_portable=is_portable)
        try:
            packer.add("error", type(error) if bare else error)
        except UnsendableError:
            continue
        if sum(packer.sizes().values()) < MESSAGE_BYTES // 2:
            return packer.finish(Store()).to_bytes()
    return b""
