"""A proxy to an engine or an API server, whose connections can be held up in mid-transfer, cut, or left silent."""

import re
import socket
import threading
from collections import Counter
from contextlib import suppress


class Proxy:
    def __init__(self, target, path=None):
        """`target` is a host and a port; or a Unix socket, and then the proxy listens at `path`.

        Each pattern in `to_refuse` has one plain HTTP request without a body answered with an error.
        """
        self._target, self._family = target, socket.AF_UNIX if path else socket.AF_INET
        self._listener = socket.create_server(str(path) if path else ("127.0.0.1", 0), family=self._family)
        self.port = None if path else self._listener.getsockname()[1]
        self._open, self._silenced, self._limits = [], set(), {}
        self._changed = threading.Condition()
        self.passed, self.holds = Counter(), 0
        self.to_refuse = []
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket(self._family)
                far.connect(self._target)
                self._open += [near, far]
                for ends in ((near, far, "up"), (far, near, "down")):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, way):
        def may_go_on():
            is_held = size > 1 << 20 and self.passed[way] > self._limits.get(way, float("inf"))
            return not is_held and source not in self._silenced

        size = 0
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if pattern := next((each for each in self.to_refuse if re.match(each, data)), None):
                    self.to_refuse.remove(pattern)
                    source.sendall(b"HTTP/1.1 500 Internal Server Error\r\nContent-Length: 4\r\n\r\nbusy")
                    continue
                size += len(data)
                if size > 1 << 20 and not may_go_on():
                    # A link does not wait for the end of a TLS record to fail.
                    sink.sendall(data[:-1])
                    data = data[-1:]
                with self._changed:
                    self.holds += not may_go_on()
                    self._changed.wait_for(may_go_on)
                    self.passed[way] += len(data)
                sink.sendall(data)
        with suppress(OSError):
            if source not in self._silenced:
                sink.shutdown(socket.SHUT_RDWR)

    def hold(self, way, after):
        """Once that many bytes have passed "up" or "down", large transfers stand still."""
        self._limits[way] = after

    def resume(self):
        with self._changed:
            self._limits.clear()
            self._changed.notify_all()

    def cut(self):
        for each in list(self._open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence(self):
        """The connections that are open now stay so, but nothing is read from them or passed on."""
        self._silenced.update(self._open)

    def close(self):
        self._listener.close()
        self.cut()
        self._silenced.clear()
        self.resume()
