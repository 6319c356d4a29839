"""Brings an interrupt to the code of a rank that lives for one job."""

import signal
import socket
import threading
from types import FrameType

from .. import system
from ..libraries.pytorch import collectives
from ..processes import unseen_thread
from ..protocol import messages
from . import link

_GLANCE_S = 0.25
"""Twice this is well within the time that a rank is given after another has failed."""


class JobInterrupts:
    is_lasting = False

    def __init__(self, world_size: int) -> None:
        self._has_peers = world_size > 1
        self._is_answered = threading.Event()
        """This event is set once the cell's code has had an interrupt, or has ended."""

    def before_inputs(self) -> None:
        """The worker starts ranks with SIGINT blocked, so that an early one waits for this."""
        signal.signal(signal.SIGINT, self._handle if self._has_peers else signal.default_int_handler)
        if self._has_peers:
            # Python runs a handler only when the main thread is back from the GPU, but writes here at once.
            signals, wakeup = socket.socketpair()
            wakeup.setblocking(False)
            signal.set_wakeup_fd(wakeup.detach(), warn_on_full_buffer=False)
            unseen_thread(self._free_if_stuck, signals).start()
        system.allow_interrupts()

    def before_code(self) -> None:
        pass

    def after_code(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._is_answered.set()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._is_answered.set()
        raise KeyboardInterrupt

    def _free_if_stuck(self, signals: socket.socket) -> None:
        """A rank that waits for its GPU, behind a collective that nobody will match, never sees the interrupt."""
        while signals.recv(1)[0] != signal.SIGINT:
            pass
        if not self._is_answered.wait(_GLANCE_S) and collectives.is_blocked(_GLANCE_S):
            link.tell(messages.Ended(), in_order=False)  # Or it would be killed before it could save.
            if not self._is_answered.wait(collectives.STUCK_S):
                collectives.break_groups()
