"""A backend as another package would have written it for 0.1.0. It uses only that release's names."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import asdict

from jupyter_trainer.runtime.seat import Seat
from jupyter_trainer.runtime.wire import Stream

from jupyter_trainer.backends import Backend, remote, restarts
from jupyter_trainer.backends.base import SILENCE_S, Finding, Sighting
from jupyter_trainer.backends.capacity import Capacity, Machine, Pool
from jupyter_trainer.runtime.processes import free_port, hold_lock, is_locked, python_command


class EarlierBackend(Backend):
    honours = frozenset({"retries"})
    is_remote = True

    def working_dir(self):
        return os.path.abspath("../there")

    def gpu_advice(self):
        return "Buy one."

    def render(self, name):
        return [{"name": name}]

    def start(self, folder, secrets):
        root, port = folder.path / "instance", free_port()
        (root / "boot").mkdir(parents=True)
        for name, data in remote.boot_files(folder, secrets).items():
            (root / "boot" / name).write_bytes(data)
        (root / "port").write_text(str(port))
        seat = Seat(str(root / "run"), 0, "127.0.0.1", port, str(root / "environments"), str(root / "boot"))
        command = [*python_command(sys.executable, str(root / "boot/runtime.zip"), "agent"), json.dumps(asdict(seat))]
        with hold_lock(root / "lock") as lock:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            lock.write(str(subprocess.Popen(command, pass_fds=[lock.fileno()], start_new_session=True, **quiet).pid))

    def inspect(self, folder):
        if is_locked(folder.path / "instance/lock"):
            return Sighting(is_up=True, waiting_since=time.time())
        return Sighting(is_over=True, failure="Its process is gone.")

    def connect(self, folder) -> Stream:
        return socket.create_connection(("127.0.0.1", int((folder.path / "instance/port").read_text())), SILENCE_S)

    def remove(self, folder):
        if is_locked(lock := folder.path / "instance/lock"):
            os.kill(int(lock.read_text()), 9)
            is_locked(lock, wait=True)
        shutil.rmtree(folder.path / "instance", ignore_errors=True)

    def replace(self, folder):
        if not restarts.take_turn(folder):
            return False
        self.remove(folder)
        self.start(folder, restarts.secrets_again(self.spec))
        return True

    def check(self):
        return [Finding("as it always was")]

    def capacity(self):
        return Capacity("there", [Machine("old", pools=[Pool("gpu", 2, 1, 1)])])
