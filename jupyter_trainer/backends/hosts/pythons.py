"""Chooses among a host's Pythons, for a job without `--python`.

The choice is made by the job's own command, after `--setup`, as each host and each of Slurm's nodes has its own path.
"""

import posixpath
import re
import shlex
import sys

from ...runtime.hosts.folders import NAME

USUAL = "python3"
OLDEST_MINOR, _NEWER_MINORS = 10, 5
_SCRIPT = """\
usual=$(python3 -E -S -c "import sys; print(sys.version_info[1])" </dev/null 2>/dev/null)
{keep}[ -x {downloaded} ] && exec {downloaded} "$@"
for minor in {minors}; do
  [ "$usual" = $minor ] && break
  python3.$minor -E -S -c "" </dev/null >/dev/null 2>&1 && exec python3.$minor "$@"
done
exec python3 "$@"
"""
_KEEP_THAT_OF_SETUP = f"""\
case $(command -v python3) in
  /bin/* | /usr/bin/* | /usr/local/bin/*) ;;
  *) [ "$usual" -ge {OLDEST_MINOR} ] 2>/dev/null && exec python3 "$@" ;;
esac
"""


def downloaded_on(folder: str) -> str:
    """Write, for a shell, where a host with that `--host-dir` keeps the Python that `python_download` gives it."""
    home, rest = re.findall(r"^(~[\w.-]*(?:/|$))?(.*)", folder, re.DOTALL)[0]
    return (home and f"{home.rstrip('/')}/") + shlex.quote(
        posixpath.join(rest, NAME, f"python3.{sys.version_info.minor}")
    )


def best(folder: str = "~", *, has_bash: bool, has_setup: bool) -> list[str]:
    """Build a command that runs the best Python on its path, with the arguments that follow.

    That is the notebook's version, also if it was downloaded to our `folder`; else the next newer one, as the
    notebook's packages may refuse an older; else the newest. A `python3` that `--setup` has brought, as with a module
    or an environment, is the user's choice and stays.
    """
    own = sys.version_info.minor
    minors = [*range(own, own + _NEWER_MINORS + 1), *range(own - 1, OLDEST_MINOR - 1, -1)]
    keep, downloaded = _KEEP_THAT_OF_SETUP if has_setup else "", f"{downloaded_on(folder)}/python/bin/python3"
    script = _SCRIPT.format(keep=keep, downloaded=downloaded, minors=" ".join(map(str, minors)))
    # Some `sh` drop the functions that bash has exported, such as `module`.
    return [*(["bash", "--norc"] if has_bash else ["sh"]), "-c", script, USUAL]
