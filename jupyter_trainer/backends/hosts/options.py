"""The options that the SSH and Slurm backends both bring."""

import re
from typing import Any

from ...options import values
from ...options.spec import Option


def one_line(value: Any) -> str:
    if not (text := values.text(value)).isprintable():
        raise ValueError("needs one line of text")
    return text


def _host_name(value: Any) -> str:
    if not re.fullmatch(r"[^-\s]\S*", name := one_line(value)):
        raise ValueError("needs a name as you would give it to ssh, such as gpu-box or me@10.0.0.5")
    return name


def _host_dir(value: Any) -> str:
    if not re.match(r"/|~(/|$)", path := one_line(value)):
        raise ValueError("needs a path on the host that begins with / or ~/, such as /scratch/me")
    if "$" in path:
        raise ValueError("needs the path written out, as the host's variables are not expanded")
    # Search paths and a container's mounts are split at the first two, and Slurm drops the third from a log's path.
    if re.search(r"[:,\\]", path):
        raise ValueError("needs a path without a colon, a comma or a backslash")
    return path.rstrip("/") or "/"


def _one_node_each(hosts: tuple[str, ...]) -> dict[str, Any]:
    return {"nodes": len(hosts)} if hosts[1:] else {}


HOST_OPTIONS = (
    Option.of(
        "--host HOST",
        "an SSH host per node, or more as a pool; or Slurm's login node",
        _host_name,
        (),
        implies=_one_node_each,
    ),
    Option.of("--ssh-config FILE", "as `ssh -F`", values.path),
    Option.of("--python PATH", "the job's Python there, which has its libraries", one_line),
    Option.of("--setup SHELL", "run this first in the job's shell, as in `module load cuda`"),
    Option.of("--host-dir PATH", "where `.jupyter-trainer` is on the host, in place of the home folder", _host_dir),
)
