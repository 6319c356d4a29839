"""A debugger's client, written apart from the package's own, that attaches as VS Code does."""

import itertools
import json
import queue
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager


class Editor:
    def __init__(self, config, breakpoints=None):
        """`breakpoints` has the lines for each local path."""
        self._socket = socket.create_connection((config["connect"]["host"], config["connect"]["port"]))
        self._numbers, self._inbox, self._passed_over = itertools.count(1), queue.Queue(), []
        threading.Thread(target=self._read, daemon=True).start()
        self.ask("initialize", adapterID="debugpy", clientID="vscode", pathFormat="path")
        attach = self._send("attach", config)
        self.event("initialized")
        for path, lines in (breakpoints or {}).items():
            reply = self.ask("setBreakpoints", source={"path": str(path)}, breakpoints=[{"line": n} for n in lines])
            assert all(each["verified"] for each in reply["breakpoints"]), reply
        self.ask("configurationDone")
        assert self._await(lambda message: message.get("request_seq") == attach)["success"]

    def _read(self):
        with self._socket.makefile("rb") as stream:
            while header := stream.readline():
                stream.readline()
                self._inbox.put(json.loads(stream.read(int(header.split()[1]))))
        self._inbox.put(None)

    def _send(self, command, arguments):
        number = next(self._numbers)
        body = json.dumps({"seq": number, "type": "request", "command": command, "arguments": arguments})
        self._socket.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return number

    def _await(self, is_wanted):
        while not (found := next(filter(is_wanted, self._passed_over), None)):
            self._passed_over.append(self._inbox.get(timeout=60))
            assert self._passed_over[-1], "the debugger's connection has ended"
        self._passed_over.remove(found)
        return found

    def ask(self, command, **arguments):
        number = self._send(command, arguments)
        reply = self._await(lambda message: message.get("request_seq") == number)
        assert reply["success"], reply
        return reply.get("body")

    def event(self, name):
        return self._await(lambda message: message.get("event") == name).get("body")

    def stopped(self):
        """Wait for a stop, and give the path and line of each frame."""
        self.thread = self.event("stopped")["threadId"]
        self.frames = self.ask("stackTrace", threadId=self.thread)["stackFrames"]
        return [(frame["source"]["path"], frame["line"]) for frame in self.frames]

    def variables(self):
        scope = self.ask("scopes", frameId=self.frames[0]["id"])["scopes"][0]
        found = self.ask("variables", variablesReference=scope["variablesReference"])["variables"]
        return {each["name"]: each["value"] for each in found}

    def evaluate(self, expression):
        return self.ask("evaluate", expression=expression, frameId=self.frames[0]["id"], context="repl")["result"]

    def go(self, how="continue"):
        """Without waiting for the reply, as the job may end first."""
        self._send(how, {"threadId": self.thread})

    def detach(self):
        self.ask("disconnect", terminateDebuggee=False)
        self._socket.close()


@contextmanager
def in_a_shell(*words, **options):
    """The launch configuration of a command that runs until it is interrupted."""
    with subprocess.Popen(["jupyter", "trainer", *words, "--json"], stdout=subprocess.PIPE, **options) as shell:
        try:
            yield json.loads(b"".join(iter(lambda: shell.stdout.readline() or 1 / 0, b"}\n")) + b"}")
        finally:
            shell.send_signal(signal.SIGINT)
