"""Where a node gets the project's files that it was not sent. Each raises `TrainerError` if it cannot."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from ....errors import TrainerError
from ...folder.listings import Entries
from ...protocol import messages, project_files
from ...protocol.wire import Channel, Message

Answer = TypeVar("Answer")
_QUIET_S = 5
"""How long a wait for the notebook lasts before the log tells of it."""


class Source(ABC):
    """Files arrive in the folder `store`. If that `is_shared`, other nodes get them from there too."""

    def __init__(self, store: Path, *, is_shared: bool = False) -> None:
        self.store, self.is_shared, self._turn = store, is_shared, threading.Lock()

    @abstractmethod
    def _talk(self, ask: Callable[[Channel], Answer]) -> Answer: ...

    def entries(self, folder: str) -> Entries:
        with self._turn:
            return self._talk(partial(project_files.ask_entries, folder=folder))

    def bring(self, names: list[str]) -> None:
        """See to it that the store has those files, as far as the notebook has them."""

        def lacking() -> list[str]:
            return [name for name in names if not (self.store / name).exists()]

        with self._turn:
            if lacking():
                self._talk(lambda channel: project_files.ask_files(channel, lacking(), self.store))


class FromLead(Source):
    def __init__(self, store: Path, call: Callable[[], Channel]) -> None:
        super().__init__(store)
        self._call = call

    def _talk(self, ask: Callable[[Channel], Answer]) -> Answer:
        try:
            with self._call() as lead:
                return ask(lead)
        except ConnectionError as error:
            raise TrainerError(f"node 0 is out of reach ({error})") from None


class FromNotebook(Source):
    """The lead's. It cannot dial out, so it says that it `is_waiting`, and the supervisor then offers a channel."""

    def __init__(
        self, store: Path, patience_s: float, post: Callable[[Message], None], on_wait: Callable[[], None], nodes: int
    ) -> None:
        super().__init__(store, is_shared=nodes > 1)
        self._patience_s, self._post, self._on_wait = patience_s, post, on_wait
        self._changed = threading.Condition()
        self._line: Channel | None = None
        self._is_closed = self.is_waiting = False

    def attend(self, channel: Channel) -> None:
        """Take the supervisor's channel. Returns when that is of no more use."""
        with self._changed:
            self._line, self.is_waiting = channel, False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._line is not channel or self._is_closed)
        channel.close()

    def close(self) -> None:
        with self._changed:
            self._is_closed, self.is_waiting = True, False
            self._changed.notify_all()

    def pass_on(self, request: messages.GetEntries | messages.GetFiles, node: Channel) -> None:
        """Answer another node."""
        try:
            if isinstance(request, messages.GetEntries):
                return project_files.send_entries(node, self.entries(request.folder))
            self.bring(request.names)
        except TrainerError as error:
            return node.send({"problem": str(error)})
        return project_files.send_files(node, self.store, request.names, lambda name: True)

    def _talk(self, ask: Callable[[Channel], Answer]) -> Answer:
        while True:
            line = self._await_line()
            try:
                return ask(line)
            except OSError as error:
                with self._changed:
                    self._line = None if self._line is line else self._line
                    self._changed.notify_all()
                if not isinstance(error, ConnectionError):
                    raise TrainerError(error.strerror or str(error)) from None

    def _await_line(self) -> Channel:
        def has_news() -> bool:
            return bool(self._line) or self._is_closed

        deadline = time.monotonic() + self._patience_s
        with self._changed:
            self.is_waiting = not has_news()
            self._on_wait()
            if not self._changed.wait_for(has_news, min(_QUIET_S, self._patience_s)):
                self._post({"kind": "note", "text": "The job waits for a file, which only its notebook can send."})
                self._changed.wait_for(has_news, deadline - time.monotonic())
            self.is_waiting = False
            if self._is_closed:
                raise TrainerError("its cell has ended")
            if not self._line:
                raise TrainerError(f"no notebook has answered for {self._patience_s:g} s")
            return self._line
