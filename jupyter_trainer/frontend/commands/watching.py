"""The commands that look at GPUs, and into jobs that run."""

import json
import re
from pathlib import Path

from ... import console
from ...client import availability
from ...client.registry import all_jobs, find_job
from ...client.tunnels import Tunnel
from ...errors import OptionError
from ...options import config
from .. import top
from ..links import hand_over
from .table import Call, command

_tunnels: dict[tuple[Path, str, int], Tunnel] = {}


@command("top", "subject", "json")
def _top(call: Call) -> None:
    """Show the GPUs by node or by job."""
    subject = call.expand(call.arguments.subject).removesuffix("s")
    if subject == "job":
        jobs = top.jobs_facts(all_jobs(call.options, call.chosen_backend()))
        return call.answer(jobs, lambda: top.jobs_text(jobs))
    if subject != "node":
        raise OptionError(f'top shows "node" or "job", not "{call.expand(call.arguments.subject)}".')
    spec = config.resolve(call.options)
    facts = availability.measure(spec)
    return console.answer(json.dumps(facts, indent=2)) if call.arguments.json else top.show_nodes(spec, facts)


@command("tensorboard", "jobs")
def _tensorboard(call: Call) -> None:
    """Serve TensorBoard for one job, or to compare several."""
    names = [name for word in call.arguments.jobs for name in call.expand(word).split(",") if name]
    first, *others = [find_job(name, call.options) for name in names] or [find_job(None, call.options)]
    hand_over(first.tensorboard(*others))


@command("forward", "job", "port", "node")
def _forward(call: Call) -> None:
    """Lead a port of this machine's loopback to a port of a job."""
    local_port, port = call.value("--port", _ports, "The port")
    job, instance = call.job(), call.value("--instance", str)
    # A cell that is run again keeps its address.
    key = (job.folder.path, instance, port)
    if not ((kept := _tunnels.get(key)) and kept.is_open and local_port in (0, kept.port)):
        _tunnels[key] = job.forward(port, local_port, instance)
    hand_over(_tunnels[key])


def _ports(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:([0-9]*):)?([0-9]+)", text)):
        raise ValueError(f'needs PORT or LOCAL:PORT, such as 6006 or 16006:6006, not "{text}"')
    return int(match[1] or 0), int(match[2])
