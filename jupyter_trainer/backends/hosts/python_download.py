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
from ...errors import PermanentError, TrainerError, last_line
from .link import Host, skip_to
from .pythons import downloaded_on

_MARKER = b"<jupyter-trainer: which Python?>\n"
_SCRIPT = """\
{{ set -e; umask 077; place={place}; partial=$place.$$
libc=gnu; ldd --version 2>&1 | grep -q musl && libc=musl
echo {marker}; echo "$(uname -s) $(uname -m) $libc"
read -r go; mkdir -p "$partial"; trap 'rm -rf "$partial"' EXIT
tar -xzf - -C "$partial"; "$partial/python/bin/python3" -c ""
mkdir -p "$place"; [ -e "$place/python" ] || mv "$partial/python" "$place/"; exit; }}
"""


def give_to(host: Host, need: str) -> None:
    """`need` is the error that this is to mend. It is raised, with the reason, if that cannot be done."""
    try:
        _give_to(host)
    except TrainerError as error:
        raise PermanentError(f"{need}\nNo other Python could be fetched for {host.title}, as {error}.") from None


def _give_to(host: Host) -> None:
    shown, release = console.LiveText("status"), f"3.{sys.version_info.minor}"
    script = _SCRIPT.format(place=downloaded_on(host.folder), marker=shlex.quote(_MARKER.decode().strip()))
    shown.show_status(f"Fetching Python {release} for {host.title}")
    with TemporaryFile() as complaints:
        try:
            with host.start_shell(complaints) as shell, suppress(OSError):  # It has ended, and has said why.
                assert shell.stdin
                assert shell.stdout
                shell.stdin.write(script.encode())
                shell.stdin.flush()
                skip_to(_MARKER, shell.stdout, [])
                _send(_url_for(release, *shell.stdout.readline().decode().lower().split()), shell.stdin)
        except BrokenPipeError:  # On closing, for the same reason.
            pass
        finally:
            shown.show("")
        if shell.wait():
            complaints.seek(0)
            raise TrainerError(
                f"it does not unpack or run there: {last_line(complaints.read().decode(errors='replace'))}"
            )
    console.note(f"{host.title} has no Python that suits the job, so it has been given Python {release}.")


def _url_for(release: str, system: str, architecture: str, libc: str) -> str:
    from ...capture.environment import indexes

    architecture = architecture.replace("arm64", "aarch64")
    wanted = f"macos-{architecture}-none" if system == "darwin" else f"{system}-{architecture}-{libc}"
    listing = ["python", "list", f"cpython-{release}-{wanted}", "--only-downloads", "--all-platforms", "--all-arches"]
    found = json.loads(indexes.uv([*listing, "--output-format", "json"], Path.cwd()))
    if not found:
        raise TrainerError(f"there is no build for {wanted}")
    return str(found[0]["url"])


def _send(url: str, shell: IO[bytes]) -> None:
    from urllib.request import urlopen

    try:
        download = urlopen(url, timeout=15)
    except OSError as error:
        raise TrainerError(f"it cannot be downloaded here ({error}); UV_PYTHON_INSTALL_MIRROR names a mirror") from None
    with download:
        shell.write(b"go\n")
        shutil.copyfileobj(download, shell)
