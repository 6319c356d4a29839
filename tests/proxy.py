"""A TCP proxy on loopback whose connections can be cut, or left open and silent."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, host, port):
        self._target, self._open, self._silenced = (host, port), [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = self._listener.accept()[0], socket.create_connection(self._target)
                self._open += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if source not in self._silenced:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        for each in list(self._open):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def silence(self):
        self._silenced.update(self._open)

    def close(self):
        self._listener.close()
        self.cut()
