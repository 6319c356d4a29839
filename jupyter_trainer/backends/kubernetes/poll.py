"""One poll of a namespace for all the jobs that this process watches there."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...errors import TrainerError
from .api import Api, ApiError
from .manifests import Manifest

_FRESH_S, _OLDEST_S = 0.04, 1.5
_BACK_OFF = 0.08
"""A list may be as old as this share of the time since we last changed something."""
_EVENTS_S = 1
_WATCHED_S = 10


@dataclass
class _Answer:
    at: float
    items: list[Manifest]
    error: TrainerError | None = None


class Poll:
    """A short-lived cache of one namespace's lists of objects. It may be shared between threads."""

    def __init__(self, api: Api) -> None:
        self._api, self._lock = api, threading.Lock()
        self._answers: dict[tuple[str, ...], _Answer] = {}
        self._watched: dict[str, float] = {}
        self._changed_at = time.monotonic()

    def note_change(self) -> None:
        """Call this after making or deleting an object, as all answers so far are then outdated."""
        with self._lock:
            self._answers.clear()
            self._changed_at = time.monotonic()

    def labelled(self, resource: str, selector: str, job_id: str) -> list[Manifest]:
        """The objects that match "KEY=VALUE". While several jobs are watched, one list of all with that key serves."""
        key, _, value = selector.partition("=")
        with self._lock:
            now = time.monotonic()
            self._watched = {each: at for each, at in self._watched.items() if now - at < _WATCHED_S} | {job_id: now}
            items = self._list(resource, "labelSelector", selector if len(self._watched) == 1 else key, _FRESH_S)
        return [each for each in items if each["metadata"]["labels"][key] == value]

    def events(self, about: Manifest, kind: str, parts: Sequence[tuple[str, str]] = ()) -> list[Manifest]:
        """An object's events, oldest first, with those of its `parts`, which are known only by kind and name."""
        metadata = about["metadata"]
        found = self._events(kind, "uid", metadata["uid"])
        for part_kind, name in parts:
            # An earlier job may have had the same name.
            found += [
                each for each in self._events(part_kind, "name", name) if _time(each) >= metadata["creationTimestamp"]
            ]
        return sorted(found, key=lambda event: (_time(event), event["metadata"]["name"]))

    def _events(self, kind: str, field: str, value: str) -> list[Manifest]:
        try:
            with self._lock:
                selector = f"involvedObject.kind={kind}"
                selector += f",involvedObject.{field}={value}" if len(self._watched) == 1 else ""
                items = self._list("events", "fieldSelector", selector, _EVENTS_S)
        except ApiError:  # They only add detail.
            return []
        return [each for each in items if each["involvedObject"].get(field) == value]

    def _list(self, resource: str, field: str, selector: str, fresh_s: float) -> list[Manifest]:
        now = time.monotonic()
        self._answers = {key: each for key, each in self._answers.items() if now - each.at < _OLDEST_S}
        answer = self._answers.get((resource, selector))
        if not answer or now - answer.at > max(fresh_s, (now - self._changed_at) * _BACK_OFF):
            query: dict[str, Any] = {field: selector}
            try:
                items, error = self._api.call("GET", resource, None, **query)["items"], None
            except TrainerError as raised:
                items, error = [], raised
            if resource not in ("pods", "events"):
                # Pods that are older than their job's status would seem to be missing.
                self._answers = {key: each for key, each in self._answers.items() if key[0] != "pods"}
            answer = self._answers[resource, selector] = _Answer(time.monotonic(), items, error)
        if answer.error:
            raise answer.error.with_traceback(None)
        return answer.items


def _time(event: Manifest) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])


@cache
def of(api: Api) -> Poll:
    return Poll(api)
