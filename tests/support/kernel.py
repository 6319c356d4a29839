"""A real kernel, driven as a front end would drive it."""

import json
import os
import queue
import re
import signal
import sys
import time
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ANSI = re.compile(r"\x1b\[[0-9;]*m")
WIDGET = "application/vnd.jupyter.widget-view+json"


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


@dataclass
class Cell:
    """What one cell has shown."""

    stdout: str = ""
    stderr: str = ""
    displays: list = field(default_factory=list)
    """The cell's own displays and its result, in order, as (message type, data)."""
    ours: dict = field(default_factory=dict)
    """The extension's displays as they stand: (kind, text) by display."""
    statuses: list = field(default_factory=list)
    """Every text that the status line has had."""
    bundles: dict = field(default_factory=dict)
    """The same displays, with all their forms."""
    error: tuple | None = None
    traceback: str = ""
    is_done: bool = False

    def said(self, *kinds):
        return "\n".join(text for kind, text in self.ours.values() if text and (not kinds or kind in kinds))

    @property
    def warnings(self):
        return self.said("warning")

    @property
    def widget(self):
        """The id of the one widget that it shows."""
        (view,) = (bundle[WIDGET] for bundle in self.bundles.values() if WIDGET in bundle)
        return view["model_id"]

    @property
    def result(self):
        return next((data["text/plain"] for kind, data in self.displays if kind == "execute_result"), None)

    def take(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
        elif kind == "error":
            self.error = (content["ename"], content["evalue"])
            self.traceback = ANSI.sub("", "\n".join(content["traceback"]))
        elif kind == "status":
            self.is_done = content["execution_state"] == "idle"
        elif mark := content.get("metadata", {}).get("jupyter_trainer"):
            key = (content.get("transient") or {}).get("display_id", len(self.ours))
            self.ours[key] = (mark["kind"], content["data"]["text/plain"])
            self.bundles[key] = content["data"]
            self.statuses += [self.ours[key][1]] if mark["kind"] == "status" else []
        elif kind in ("display_data", "update_display_data", "execute_result", "clear_output"):
            self.displays.append((kind, content.get("data")))


class Kernel:
    def __init__(self, folder, env=None, first_cell="%load_ext jupyter_trainer"):
        self.folder = folder
        self.widgets, self._replies, self._cells = {}, [], {}
        # Not TCP, whose ports another process may take between being chosen and being bound.
        sockets = {} if os.name == "nt" else {"transport": "ipc", "ip": f"/tmp/kernel-{os.urandom(8).hex()}"}
        self.manager = KernelManager(**sockets)
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(
            argv=[*argv, "--HistoryManager.enabled=False", "--log-level=ERROR"], language="python"
        )
        self.manager.start_kernel(cwd=str(folder), env={**os.environ, **(env or {})})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.run(first_cell)

    def start(self, code, **options):
        self._request = self.client.execute(code, stop_on_error=False, **options)
        self.cell = self._cells[self._request] = Cell()
        return self.cell

    def asked(self):
        """The running cell's next prompt."""
        while True:
            self.until(lambda _: self.client.stdin_channel.msg_ready())
            if (message := self.client.get_stdin_msg())["parent_header"]["msg_id"] == self._request:
                return message["content"]

    def answer(self, text):
        self.client.input(text)

    def reply_to_pdb(self, *commands):
        for command in commands:
            assert self.asked()["prompt"] == "(Pdb) "
            self.answer(command)

    def until(self, condition, seconds=120):
        """Take in the running cell's output until the condition holds of it."""
        deadline = time.monotonic() + seconds
        while not condition(self.cell):
            assert not self.cell.is_done, f"the cell ended first: {self.cell}"
            assert time.monotonic() < deadline, f"the cell is stuck: {self.cell}"
            self._listen()
        return self.cell

    def eventually(self, condition, seconds=60):
        """Take in what the kernel sends, for any cell, until the condition holds."""
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, f"the condition never held: {self.cell}"
            self._listen()
        return value

    def _listen(self):
        try:
            message = self.client.get_iopub_msg(timeout=0.1)
        except queue.Empty:
            assert self.manager.is_alive(), "the kernel has died"
            return
        content = message["content"]
        if message["msg_type"] in ("comm_open", "comm_msg"):
            self.widgets.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
            self._replies += [content["data"]["content"]] if content["data"].get("method") == "custom" else []
        elif cell := self._cells.get(message["parent_header"].get("msg_id")):
            cell.take(message)

    def facts(self, cell):
        """What the cell's widget shows now."""
        return self.widgets[cell.widget]["facts"]

    def press(self, cell, action):
        """As a button of the cell's widget does where there is no server extension."""
        request = {"comm_id": cell.widget, "data": {"method": "custom", "content": {"ticket": 1, "action": action}}}
        self.client.shell_channel.send(self.client.session.msg("comm_msg", request))
        self.eventually(lambda: self._replies)
        return self._replies.pop()

    def finish(self):
        return self.until(lambda cell: cell.is_done)

    def attempt(self, code):
        self.start(code)
        return self.finish()

    def run(self, code):
        cell = self.attempt(code)
        assert not cell.error, cell.traceback
        return cell

    def refusal(self, code):
        """The message of a cell that must fail with an error of ours, shown without a traceback."""
        cell = self.attempt(code)
        assert cell.error, cell
        ours = ("TrainerError", "OptionError", "JobNotFoundError", "PermanentError", "FaultError", "ApiError")
        assert cell.error[0] in ours, cell.traceback
        assert cell.traceback == ": ".join(cell.error)
        return cell.error[1]

    def value(self, expression):
        return json.loads(self.run(f"print(__import__('json').dumps({expression}))").stdout)

    def command(self, words):
        return json.loads(self.run(f"%train {words} --json").said())

    def ask(self, method, code):
        """A completion or an inspection."""
        request = getattr(self.client, method)(code)
        while (reply := self.client.get_shell_msg(timeout=60))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"]

    def interrupt(self):
        self.manager.interrupt_kernel()

    def kill(self):
        if os.name != "nt":  # There, closing kills it.
            os.killpg(self.manager.provisioner.pgid, signal.SIGKILL)
        self.close()

    def close(self):
        if self.manager.has_kernel:
            self.client.stop_channels()
            self.manager.shutdown_kernel(now=True)
