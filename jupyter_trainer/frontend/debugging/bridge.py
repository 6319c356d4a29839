"""Lets JupyterLab's own debugger drive a job, by standing between it and the kernel's debugger.

While the job is paused, requests about the stack go to the job. Breakpoints go to both.
"""

import asyncio
import inspect
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...client.debugging.session import DebugSession
from ...errors import TrainerError
from ...runtime.protocol.wire import Message
from .dap import DapClient

_RESUMING = {"continue", "next", "stepIn", "stepOut"}
_OF_A_PAUSED_JOB = _RESUMING | {
    *("stackTrace", "scopes", "variables", "evaluate", "threads", "completions", "exceptionInfo"),
    *("setVariable", "setExpression", "stepInTargets", "richInspectVariables", "copyToGlobals"),
}
_FOR_BOTH = {"setBreakpoints", "setExceptionBreakpoints"}
_REPLY_FIRST_S, _ATTACH_WAIT_S = 0.1, 60


class Bridge:
    """Stands between Lab and a kernel's debugger. It passes everything through until a job is attached."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._kernels_own = kernel, kernel.do_debug_request
        self._settings: dict[str, tuple[str, Message]] = {}
        self._job: DapClient | None = None
        self._paused: int | None = None
        self._may_publish = threading.Event()
        self._may_publish.set()
        kernel.do_debug_request = self._handle

    @staticmethod
    def of(shell: Any) -> "Bridge | None":
        """Find or make the kernel's bridge. Returns None where the kernel's internals are not as expected."""
        kernel: Any = getattr(shell, "kernel", None)
        handler = getattr(kernel, "do_debug_request", None)
        if isinstance(bridge := getattr(handler, "__self__", None), Bridge):
            return bridge
        debugger = getattr(kernel, "debugger", None)
        is_known = hasattr(kernel, "_publish_debug_event") and all(
            hasattr(debugger, name) for name in ("is_started", "breakpoint_list")
        )
        return Bridge(kernel) if is_known and inspect.iscoroutinefunction(handler) else None

    @property
    def is_on(self) -> bool:
        """Whether the user has switched the debugger on."""
        return bool(self._kernel.debugger.is_started)

    @property
    def has_breakpoints(self) -> bool:
        return self.is_on and any(list(self._kernel.debugger.breakpoint_list.values()))

    @property
    def is_attached(self) -> bool:
        return bool(self._job and self._job.is_open)

    @property
    def is_paused(self) -> bool:
        return self.is_attached and self._paused is not None

    def attach(self, session: DebugSession, cell_path: str | None) -> None:
        """Attach to a job. `cell_path` is JupyterLab's file name for the cell; without it, Lab opens the job's copy."""
        self.detach()
        config, is_ready = session.launch_config, threading.Event()
        config["pathMappings"][0]["localRoot"] = cell_path or str(session.source_path)
        config |= {"variablePresentation": {"special": "hide", "function": "hide"}, "steppingResumesAllThreads": True}
        job = DapClient(
            session.port, lambda event: is_ready.set() if event["event"] == "initialized" else self._hear(event)
        )
        job.request("initialize", {"adapterID": "python", "pathFormat": "path", "supportsVariableType": True})
        attached = job.request("attach", config)
        attached.add_done_callback(lambda _: is_ready.set())
        if not is_ready.wait(_ATTACH_WAIT_S) or attached.done():
            job.close()
            raise TrainerError("JupyterLab's debugger cannot attach to the job. Another client may be attached.")
        self._job = job
        for command, arguments in self._current_settings():
            job.request(command, arguments)
        job.request("configurationDone").result()

    def detach(self) -> None:
        """Detach from the job, which then runs on."""
        job, self._job = self._job, None
        if job:
            with suppress(TimeoutError):  # The connection is closed in any case.
                job.request("disconnect", {"terminateDebuggee": False}).result(5)
            job.close()
        if self._paused is not None:
            self._hear({"type": "event", "seq": 0, "event": "continued", "body": {"threadId": self._paused}})

    def _current_settings(self) -> list[tuple[str, Message]]:
        """List the requests that set the breakpoints. Those from before the bridge lack their conditions."""
        earlier = {
            path: ("setBreakpoints", {"source": {"path": path}, "breakpoints": lines})
            for path, lines in list(self._kernel.debugger.breakpoint_list.items())
        }
        return list((earlier | self._settings).values())

    def _hear(self, event: Message) -> None:
        if event["event"] not in ("stopped", "continued"):
            return
        # Lab empties its panels on the reply to a step, so it must not hear of the next stop before that.
        self._may_publish.wait(5)
        self._paused = event["body"]["threadId"] if event["event"] == "stopped" else None
        self._kernel._publish_debug_event(event)

    async def _handle(self, request: Message) -> Any:
        command, arguments = request["command"], request.get("arguments", {})
        if self._job and self._is_for_the_job(command, arguments):
            return await self._ask(self._job, request)
        if command in _FOR_BOTH:
            self._settings[arguments.get("source", {}).get("path", command)] = (command, arguments)
            if self._job:
                await self._ask(self._job, request)
        elif command == "disconnect":
            self._settings.clear()
            await asyncio.to_thread(self.detach)
        reply = await self._kernels_own(request)
        if command == "debugInfo" and self.is_paused:
            reply["body"]["stoppedThreads"] = [self._paused]
        return reply

    def _is_for_the_job(self, command: str, arguments: Message) -> bool:
        if command == "source":
            return self.is_paused and not Path(arguments.get("source", {}).get("path", "")).is_file()
        return self.is_attached if command == "pause" else self.is_paused and command in _OF_A_PAUSED_JOB

    async def _ask(self, job: DapClient, request: Message) -> Message:
        command = request["command"]
        if command in _RESUMING:
            self._may_publish.clear()
            self._paused = None
        try:
            response = await asyncio.wrap_future(job.request(*_in_plain_dap(command, request.get("arguments", {}))))
        finally:
            asyncio.get_running_loop().call_later(_REPLY_FIRST_S, self._may_publish.set)
        if command == "richInspectVariables":
            response["body"] = {"data": {"text/plain": response.get("body", {}).get("result", "")}, "metadata": {}}
        elif command == "variables" and response["success"]:
            response["body"]["variables"] = [v for v in response["body"]["variables"] if v["name"] != "get_ipython"]
        return {"seq": 0, **response, "type": "response", "request_seq": request["seq"], "command": command}


def _in_plain_dap(command: str, arguments: Message) -> tuple[str, Message]:
    """Translate Jupyter's own debug requests into ones that debugpy knows."""
    if command == "richInspectVariables":
        return "evaluate", {
            "expression": arguments["variableName"],
            "frameId": arguments["frameId"],
            "context": "clipboard",
        }
    if command == "copyToGlobals":
        target = f"globals()[{arguments['dstVariableName']!r}]"
        return "setExpression", {
            "expression": target,
            "value": arguments["srcVariableName"],
            "frameId": arguments["srcFrameId"],
        }
    return command, arguments
