"""A machine that the tests really stop and start: an sshd whose processes all end with it, and whose disk stays."""

import os
import shutil
import subprocess

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")
_NAMESPACES = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
# It sees only its own processes, so those of other tests do not keep it on.
_FIRST_PROCESS = """
mount -t tmpfs tmpfs /run && mkdir /run/sshd || exit
{sshd} -D -f {folder}/sshd_config -o ListenAddress=$1 -E {folder}/log &
while [ -e {folder}/power ]; do sleep 0.05; done
"""
# Each start has a new address, as on a cloud.
_POWER_ON = """#!/bin/bash
cd {folder}; address=127.$((RANDOM % 250 + 2)).$((RANDOM % 250)).$((RANDOM % 250 + 1))
echo $address >>starts; echo "HostName $address" >address
flock is-on touch power
setsid flock is-on {namespaces} sh first-process $address </dev/null &>>log &
"""
_SSHD_CONFIG = """
Port 22022
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
SetEnv HOME={folder}/home PATH={folder}/bin:/usr/bin:/bin
"""
_SSH_CONFIG = """
Include {folder}/address
Port 22022
IdentityFile {folder}/key
IdentitiesOnly yes
HostKeyAlias box
UserKnownHostsFile {folder}/known
"""


def is_possible():
    if not (SSHD and shutil.which("unshare") and os.geteuid() == 0):
        return False
    return not subprocess.run([*_NAMESPACES, "true"], capture_output=True, check=False).returncode


class Machine:
    """It is off at first."""

    def __init__(self, folder):
        self.folder, self.config = folder, folder / "ssh_config"
        self.power_on, self.power_off = str(folder / "power-on"), f"rm {folder}/power"
        for name in ("home", "bin"):
            (folder / name).mkdir(parents=True)
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
        texts = {
            "first-process": _FIRST_PROCESS,
            "power-on": _POWER_ON,
            "sshd_config": _SSHD_CONFIG,
            "ssh_config": _SSH_CONFIG,
            "address": "HostName 127.255.255.254\n",
            "known": f"box {(folder / 'key.pub').read_text()}",
            "starts": "",
        }
        for name, text in texts.items():
            (folder / name).write_text(text.format(folder=folder, sshd=SSHD, namespaces=" ".join(_NAMESPACES)))
        (folder / "power-on").chmod(0o755)

    @property
    def starts(self):
        return len((self.folder / "starts").read_text().split())

    @property
    def is_on(self):
        return bool(subprocess.run(["flock", "--nonblock", self.folder / "is-on", "true"], check=False).returncode)

    def ssh(self, *words):
        return ["ssh", "-F", self.config, "-oBatchMode=yes", *words]

    def stop(self):
        (self.folder / "power").unlink(missing_ok=True)
        subprocess.run(["flock", self.folder / "is-on", "true"], check=True)
