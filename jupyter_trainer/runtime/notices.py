"""`--notify`: the text that tells how a job or a sweep has ended, and posting it.

A lead posts it just before its job is seen to end, and says so in its state. For a sweep, each lead hands in its
trial's outcome, and the one that hands in the last posts. `workers/notifying.py` sees to a notice that is left over.
"""

import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from .folder.journal import take_metrics
from .folder.layout import Layout, load_if_there, write_atomically
from .folder.state import State
from .status import Status

_TIMEOUT_S = 5
_MOST_TRIALS, _MOST_METRICS, _REASON_LENGTH = 20, 10, 300
_FORGOTTEN_S = 90 * 86400
"""After this long, a sweep's missing outcomes are not expected any more."""

Outcome = dict[str, str]
"""A job's `name` and `status`, and the `text` about it."""
Tally = Callable[[str, int, Outcome], list[Outcome]]
"""Takes a notice's id, its number of trials, and one outcome. Returns all outcomes to whoever gives the last."""


@dataclass
class Notice:
    """`notice.json`. Only this file has the URL, and it is removed once the notice has been posted."""

    url: str
    is_for_loopback: bool
    """Whether the URL means the notebook's own machine, and so something else on any other."""
    id: str
    jobs: list[str]
    """The names of the jobs that it is about."""
    sweep: str = ""


def outcome_of(layout: Layout, name: str, state: State, secrets: list[str]) -> Outcome:
    metrics: dict[str, Any] = {}
    with suppress(FileNotFoundError), layout.journal.open("rb") as journal:  # It has never started.
        for line in journal:
            take_metrics(line, metrics)
    shown = [f"{key} {value:.4g}" if type(value) is float else f"{key} {value}" for key, (_, value) in metrics.items()]
    took = f" after {timedelta(seconds=round(state.ended - state.started))}" if state.started and state.ended else ""
    reason = state.reason
    for secret in filter(None, secrets):
        reason = reason.replace(secret, "<hidden>")
    parts = [f"{name} is {state.status}{took}", " ".join(reason.split())[:_REASON_LENGTH].rstrip(".")]
    parts += [f"Last metrics: {', '.join(shown[:_MOST_METRICS])}"] if shown else []
    return {"name": name, "status": state.status, "text": " ".join(f"{part}." for part in parts if part)}


def text_of(notice: Notice, outcomes: list[Outcome]) -> str:
    if not notice.sweep:
        return f"Job {outcomes[0]['text']}"
    counts = ", ".join(f"{number} {status}" for status, number in Counter(o["status"] for o in outcomes).most_common())
    ordered = sorted(outcomes, key=lambda each: (each["status"] != Status.FAILED, len(each["name"]), each["name"]))
    more = [f"And {len(ordered) - _MOST_TRIALS} more."] if len(ordered) > _MOST_TRIALS else []
    lines = [each["text"] for each in ordered[:_MOST_TRIALS]]
    return "\n".join([f"Sweep {notice.sweep} has ended: {counts}.", *lines, *more])


def post(url: str, text: str) -> str:
    """Returns why it has not arrived, if it has not. That never has the URL."""
    from http.client import HTTPException
    from urllib import error, request

    class NoRedirects(request.HTTPRedirectHandler):
        def redirect_request(self, *details: object) -> None:
            """It would be followed without the text."""

    headers = {"Content-Type": "application/json", "User-Agent": "jupyter-trainer"}
    message = request.Request(url, json.dumps({"text": text}).encode(), headers)
    try:
        request.build_opener(NoRedirects).open(message, timeout=_TIMEOUT_S).close()
    except error.HTTPError as refusal:
        return f"the server has answered {refusal.code}"
    except error.URLError as trouble:
        return f"the server cannot be reached ({trouble.reason})"
    except (OSError, HTTPException):
        pass  # It has gone out, and only the answer is lost. Another try might arrive twice.
    return ""


def tally_in(home: Path, notice_id: str, trials: int, outcome: Outcome) -> list[Outcome]:
    """Be a `Tally`, in a folder that all who call this have in common."""
    folder = home / "outcomes" / notice_id
    for old in folder.parent.glob("*"):
        with suppress(OSError):  # Another sweep has just ended.
            if time.time() - old.stat().st_mtime > _FORGOTTEN_S:
                shutil.rmtree(old)
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / f"{outcome['name']}.json", json.dumps(outcome).encode())
    if len(list(folder.glob("*.json"))) < trials:
        return []
    whole = folder.rename(folder.with_suffix(".whole"))  # Of two that end together, this fails for one.
    outcomes = [json.loads(path.read_bytes()) for path in whole.glob("*.json")]
    shutil.rmtree(whole)
    return outcomes


class Notifier:
    """A lead's part. `env` has the job's environment variables, if they are not this process's."""

    def __init__(self, layout: Layout, tally: Tally | None, env: Mapping[str, str] | None = None) -> None:
        self._layout, self._env, self.tally = layout, env or os.environ, tally

    def announce(self, name: str, state: State, secret_env: list[str], *, is_remote: bool) -> bool:
        """Post the notice if there is one, and it is due. Returns whether it has arrived."""
        with suppress(OSError):  # The disk is full, the dealer is gone, or another trial's lead posts.
            notice = load_if_there(self._layout.notice, Notice)
            if notice and not (is_remote and notice.is_for_loopback):
                outcomes = [outcome_of(self._layout, name, state, [self._env.get(key, "") for key in secret_env])]
                if notice.sweep:
                    outcomes = self.tally(notice.id, len(notice.jobs), outcomes[0]) if self.tally else []
                return bool(outcomes) and not post(notice.url, text_of(notice, outcomes))
        return False
