"""The program that `ssh` runs for each prompt, as its SSH_ASKPASS. It passes the prompt to `prompts.received`.

It is also run as a plain file, so it imports nothing of this package.
"""

import json
import os
import signal
import socket
import sys
from contextlib import suppress

ADDRESS = "JUPYTER_TRAINER_ASKPASS"
"""The variable with the port to call on loopback, and the token to show there."""


def main() -> int:
    if ADDRESS not in os.environ or len(sys.argv) != 2:
        sys.exit("ssh runs this program for jupyter-trainer, when a host asks for a password. It has no other use.")
    if os.environ.get("SSH_ASKPASS_PROMPT") in ("none", "confirm"):
        return 1  # A notice needs no answer, and a request for permission gets a no.
    port, token = os.environ[ADDRESS].split()
    # Without an answer, whatever the cause, it goes on below.
    with suppress(OSError), socket.create_connection(("127.0.0.1", int(port))) as asker:
        asker.sendall(f"{token}{json.dumps(sys.argv[1])}\n".encode())
        if (answer := asker.makefile("rb").readline()).endswith(b"\n"):
            sys.stdout.buffer.write(answer)
            return 0
    _end_ssh()
    return 1


def _end_ssh() -> None:
    """The kernel has died. If this program only failed, `ssh` would try an empty password, which counts as wrong."""
    if sys.platform == "win32":
        import psutil

        for parent in psutil.Process().parents():
            if parent.name().lower() == "ssh.exe":
                parent.kill()
                break
    else:
        os.killpg(0, signal.SIGKILL)  # That `ssh` was started in a session of its own.


if __name__ == "__main__":
    sys.exit(main())
