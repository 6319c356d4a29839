"""An sshd on loopback that asks twice by keyboard-interactive, through PAM, and counts what it is sent."""

import socket
import subprocess
from contextlib import contextmanager

import psutil

from tests.support.kernel import eventually
from tests.support.machine import SSHD

ANSWERS = ["first pässword", "second-code-4711"]
_FILES = {
    "start": """mount -t tmpfs tmpfs /run && mkdir /run/sshd && mount --bind {folder}/pam /etc/pam.d || exit
exec {sshd} -D -f {folder}/sshd_config -E {folder}/log
""",
    "pam/sshd": """auth optional pam_echo.so Look at your phone.
auth requisite pam_exec.so quiet expose_authtok /bin/sh {folder}/check
auth required pam_permit.so
account required pam_permit.so
session required pam_permit.so
""",
    # The answers must come in turn.
    "check": """cd {folder}; turn=$(($(grep -c right verdicts) % 2 + 1))
[ "$(tr -d '\\0')" = "$(sed -n ${{turn}}p answers)" ] && echo right >>verdicts && exit
echo wrong >>verdicts; exit 1
""",
    "answers": "\n".join(ANSWERS),
    "verdicts": "",
    "log": "",
    "sshd_config": """ListenAddress 127.0.0.1:{port}
HostKey {folder}/host-key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
UsePAM yes
PermitRootLogin yes
LogLevel VERBOSE
SetEnv HOME={folder}/home
AuthenticationMethods publickey keyboard-interactive,keyboard-interactive
""",
    "ssh_config": """Host behind
  ProxyJump asks
Host locked
  IdentityFile {folder}/key
Host asks behind
  PubkeyAuthentication no
Host *
  HostName 127.0.0.1
  Port {port}
  IdentitiesOnly yes
  HostKeyAlias box
  UserKnownHostsFile {folder}/known
""",
}
PASSPHRASE = "open sesame"


class AskingHost:
    """Its names are `asks`; `behind`, through itself as a jump host; and `locked`, for a key with a passphrase."""

    def __init__(self, folder, pid):
        self.folder, self.config, self._pid = folder, folder / "ssh_config", pid

    @property
    def verdicts(self):
        return (self.folder / "verdicts").read_text().split()

    @property
    def connections(self):
        return (self.folder / "log").read_text().count("Connection from")

    @property
    def is_quiet(self):
        """Whether each connection has ended."""
        return not psutil.Process(self._pid).children()


@contextmanager
def running(folder):
    for name in ("pam", "home"):
        (folder / name).mkdir(parents=True)
    for name, passphrase in {"host-key": "", "key": PASSPHRASE}.items():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-a1", "-N", passphrase, "-f", folder / name], check=True)
    (folder / "known").write_text(f"box {(folder / 'host-key.pub').read_text()}")
    with socket.socket() as holder:  # It keeps the port from others, and lets sshd listen there.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        for name, text in _FILES.items():
            (folder / name).write_text(text.format(folder=folder, sshd=SSHD, port=holder.getsockname()[1]))
        with subprocess.Popen(["unshare", "--mount", "sh", folder / "start"]) as sshd:
            try:
                eventually(lambda: "Server listening" in (folder / "log").read_text())
                yield AskingHost(folder, sshd.pid)
            finally:
                sshd.terminate()
