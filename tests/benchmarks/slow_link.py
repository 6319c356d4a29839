"""A way to the cluster whose round trips take longer, and that may be narrow."""

import math
import queue
import socket
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlparse

import yaml


def _delay(source, sink, seconds, bytes_per_s):
    """What is on its way does not hold up what follows, as on a long line."""
    on_the_way = queue.SimpleQueue()

    def deliver():
        with suppress(OSError):
            while (arrival := on_the_way.get())[1]:
                time.sleep(max(0, arrival[0] - time.monotonic()))
                sink.sendall(arrival[1])
            sink.shutdown(socket.SHUT_WR)

    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with suppress(OSError):
        free_at = 0
        while data := source.recv(1 << 20 if bytes_per_s == math.inf else 1 << 16):
            free_at = max(free_at + len(data) / bytes_per_s, time.monotonic() - 0.01)
            time.sleep(max(0, free_at - time.monotonic()))
            on_the_way.put((time.monotonic() + seconds, data))
    on_the_way.put((0, b""))


@contextmanager
def delayed(kubeconfig, copy, round_trip_s, bytes_per_s=math.inf):
    """Writes a `copy` of the kubeconfig that leads through a proxy."""

    def accept():
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection((server.hostname, server.port or 443))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=_delay, args=(*ends, round_trip_s / 2, bytes_per_s), daemon=True).start()

    config = yaml.safe_load(Path(kubeconfig).read_text())
    (cluster,) = (each["cluster"] for each in config["clusters"])
    server = urlparse(cluster["server"])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        cluster["server"] = f"https://127.0.0.1:{listener.getsockname()[1]}"
        cluster.setdefault("tls-server-name", server.hostname)
        copy.write_text(yaml.safe_dump(config))
        threading.Thread(target=accept, daemon=True).start()
        yield
