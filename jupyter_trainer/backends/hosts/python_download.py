"""Gives a host a Python of the notebook's version, if it has none that will do.

It is the standalone build that uv would install. The notebook downloads it, and a shell there unpacks it, so the host
needs neither internet nor any Python.
"""

import json
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from ... import console
from ...errors import TrainerError, last_line
from .host import Host
from .login import open_shell, skip_to
from .pythons import downloaded_on

_RELEASE = f"3.{sys.version_info.minor}"
_MARKER = b"<jupyter-trainer: which Python?>\n"
_SCRIPT = """\
{{ set -e; umask 077; place={place}; partial=$place.$$; [ ! -e "$place/python" ] || exit 0
libc=gnu; ldd --version 2>&1 | grep -q musl && libc=musl
echo {marker}; echo "$(uname -s) $(uname -m) $libc"
read -r go; mkdir -p "$partial"; trap 'rm -rf "$partial"' EXIT
tar -xzf - -C "$partial"; "$partial/python/bin/python3" -c ""
mkdir -p "$place"; [ -e "$place/python" ] || mv "$partial/python" "$place/"; exit; }}
"""


def give_to(host: Host) -> str:
    """Returns why that cannot be done, if it cannot."""
    try:
        _give_to(host)
    except TrainerError as error:
        return (
            f"Python {_RELEASE} could not be fetched for {host.title}, as {error}. Name one there with --python or "
            "--setup, or a mirror of uv's builds in UV_PYTHON_INSTALL_MIRROR."
        )
    return ""


def _give_to(host: Host) -> None:
    shown = console.LiveText("status")
    script = _SCRIPT.format(place=downloaded_on(host.folder), marker=shlex.quote(_MARKER.decode().strip()))
    has_sent = False
    shown.show_status(f"Fetching Python {_RELEASE} for {host.title}")
    with TemporaryFile("a+b", buffering=0) as complaints:
        try:
            shell = open_shell(host, script, complaints, is_awaited=True).process
            with shell, suppress(OSError):  # It has ended, and has said why.
                assert shell.stdin
                assert shell.stdout
                skip_to(_MARKER, shell.stdout, [])
                _send(_url_for(*shell.stdout.readline().decode().lower().split()), shell.stdin)
                has_sent = True
        except BrokenPipeError:  # On closing, for the same reason.
            pass
        finally:
            shown.show("")
        if shell.wait():
            complaints.seek(0)
            raise TrainerError(
                f"it does not unpack or run there: {last_line(complaints.read().decode(errors='replace'))}"
            )
    if has_sent:
        console.note(f"{host.title} has no Python that suits the job, so it has been given Python {_RELEASE}.")


def _url_for(system: str, architecture: str, libc: str) -> str:
    from ...capture.environment import indexes

    architecture = architecture.replace("arm64", "aarch64")
    wanted = f"macos-{architecture}-none" if system == "darwin" else f"{system}-{architecture}-{libc}"
    listing = ["python", "list", f"cpython-{_RELEASE}-{wanted}", "--only-downloads", "--all-platforms", "--all-arches"]
    found = json.loads(indexes.uv([*listing, "--output-format", "json"], Path.cwd()))
    if not found:
        raise TrainerError(f"there is no build for {wanted}")
    return str(found[0]["url"])


def _send(url: str, shell: IO[bytes]) -> None:
    from urllib.request import urlopen

    try:
        download = urlopen(url, timeout=15)
    except OSError as error:
        raise TrainerError(f"it cannot be downloaded here ({error})") from None
    with download:
        shell.write(b"go\n")
        shutil.copyfileobj(download, shell)
