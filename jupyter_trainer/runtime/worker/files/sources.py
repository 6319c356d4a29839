"""Where a node gets the project's files that it was not sent. Each raises `TrainerError` if it cannot."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from ....errors import TrainerError
from ...folder.cache import Cache
from ...folder.layout import Layout
from ...folder.listings import Entries
from ...folder.members import Archive, Member
from ...protocol import messages, project_files, transfer
from ...protocol.wire import Channel, Message

Answer = TypeVar("Answer")
NO_NOTEBOOK = "no notebook has answered"
_QUIET_S = 5
"""How long a wait for the notebook lasts before the log tells of it."""


class Source(ABC):
    """`layout` is that of the job on this node."""

    def __init__(self, layout: Layout, cache: Cache) -> None:
        self._layout, self._arrivals, self._cache = layout, Layout(layout.fetched_files), cache
        self._turn = threading.Lock()
        self._arrived: dict[str, tuple[Member, bytes]] = {}
        """Each file, with the archive that has it."""
        self._answers: dict[str, list[bytes]] = {}

    @abstractmethod
    def _talk(self, ask: Callable[[Channel], Answer], patience_s: float | None = None) -> Answer: ...

    def entries(self, folder: str, patience_s: float | None = None) -> dict[str, Entries]:
        with self._turn:
            return self._talk(partial(project_files.ask_entries, folder=folder), patience_s)

    def _ask(self, request: messages.AskNotebook) -> list[bytes]:
        ask = partial(project_files.ask_files, request=request, folder=self._arrivals.path, cache=self._cache)
        return self._talk(ask, None if isinstance(request, messages.GetFiles) else request.patience_s)

    def _ask_once(self, request: messages.AskNotebook) -> list[bytes]:
        with self._turn:
            if (key := str(request.encode())) not in self._answers:
                self._answers[key] = self._ask(request)
            return self._answers[key]

    def archives(self, request: messages.GetDistributions | messages.GetFromHub) -> list[Archive]:
        """Get something that is no part of the project."""
        return [Archive(each, self._arrivals.packs) for each in self._ask_once(request)]

    def bring(self, names: list[str]) -> list[Member]:
        """Get those files, as far as the notebook has them."""
        with self._turn:
            if lacking := [name for name in names if name not in self._arrived]:
                for archive in self._ask(messages.GetFiles(lacking)):
                    members = Archive(archive, self._arrivals.packs).members
                    self._arrived |= {name: (member, archive) for name, member in members.items()}
            return [self._arrived[name][0] for name in sorted(names) if name in self._arrived]


class OverChannel(Source):
    """For a process that the notebook has started itself, and is waiting for."""

    def __init__(self, layout: Layout, cache: Cache, notebook: Channel) -> None:
        super().__init__(layout, cache)
        self._notebook = notebook

    def _talk(self, ask: Callable[[Channel], Answer], patience_s: float | None = None) -> Answer:
        return ask(self._notebook)


class FromLead(Source):
    def __init__(self, layout: Layout, cache: Cache, call: Callable[[], Channel]) -> None:
        super().__init__(layout, cache)
        self._call = call

    def hand_over(self, archive: Path) -> None:
        """Give the lead the archive of what this node has written."""
        chunks = (f"packs/{name}" for name in Archive(archive, self._layout.packs).chunks)

        def put(lead: Channel) -> None:
            lead.send(messages.PutWritten().encode())
            transfer.send(lead, self._layout.path, only=[*chunks, archive.name])

        self._talk(put)

    def _talk(self, ask: Callable[[Channel], Answer], patience_s: float | None = None) -> Answer:
        try:
            with self._call() as lead:
                return ask(lead)
        except ConnectionError as error:
            raise TrainerError(f"node 0 is out of reach ({error})") from None


class FromNotebook(Source):
    """The lead's. It cannot dial out, so it says that it `is_waiting`, and the supervisor then offers a channel."""

    def __init__(
        self,
        layout: Layout,
        cache: Cache,
        patience_s: float,
        post: Callable[[Message], None],
        on_wait: Callable[[], None],
    ) -> None:
        super().__init__(layout, cache)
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

    def pass_on(self, request: messages.GetEntries | messages.AskNotebook, node: Channel) -> None:
        """Answer another node."""
        try:
            if isinstance(request, messages.GetEntries):
                return project_files.send_entries(node, self.entries(request.folder))
            if isinstance(request, messages.GetFiles):
                archives = list({self._arrived[member.name][1] for member in self.bring(request.names)})
            else:
                archives = self._ask_once(request)
        except TrainerError as error:
            return node.send({"problem": str(error)})
        return project_files.send_files(node, archives, self._arrivals.path)

    def _talk(self, ask: Callable[[Channel], Answer], patience_s: float | None = None) -> Answer:
        while True:
            line = self._await_line(self._patience_s if patience_s is None else patience_s)
            try:
                return ask(line)
            except OSError as error:
                with self._changed:
                    self._line = None if self._line is line else self._line
                    self._changed.notify_all()
                if not isinstance(error, ConnectionError):
                    raise TrainerError(error.strerror or str(error)) from None

    def _await_line(self, patience_s: float) -> Channel:
        def has_news() -> bool:
            return bool(self._line) or self._is_closed

        deadline = time.monotonic() + patience_s
        with self._changed:
            self.is_waiting = not has_news()
            self._on_wait()
            if patience_s and not self._changed.wait_for(has_news, min(_QUIET_S, patience_s)):
                self._post({"kind": "note", "text": "The job waits for a file, which only its notebook can send."})
                self._changed.wait_for(has_news, deadline - time.monotonic())
            self.is_waiting = False
            if self._is_closed:
                raise TrainerError("its cell has ended")
            if not self._line:
                raise TrainerError(f"{NO_NOTEBOOK} for {patience_s:g} s")
            return self._line
