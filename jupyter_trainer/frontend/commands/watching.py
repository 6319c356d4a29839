"""The commands that look at GPUs, and into jobs that run."""

import json
import re

from ... import console
from ...client import gpu_counts, warm
from ...client.debugging.session import DebugSession
from ...client.ports import pods
from ...client.ports.tunnels import reuse_or_open
from ...client.registry import all_jobs, find_job
from ...errors import OptionError
from ...options import config, values
from ...sessions import upkeep
from ...sweeps import finding
from .. import top
from ..debugging.cell_debugger import instructions
from ..links import hand_over
from .dispatch import Call, command
from .sessions import sessions_text


@command("top", "subject", "json")
def _top(call: Call) -> None:
    """Show the GPUs by node or by job."""
    subject = call.expand(call.arguments.subject).removesuffix("s")
    if subject == "job":
        warm.remove_ended()
        jobs = top.jobs_facts(all_jobs(call.options, call.chosen_backend()), warm.idle(call.chosen_backend()))
        jobs["sessions"] = upkeep.listing(call.chosen_backend())
        return call.answer(jobs, lambda: f"{top.jobs_text(jobs)}\n\n{sessions_text(jobs['sessions'])}".strip())
    if subject != "node":
        raise OptionError(f'top shows "node" or "job", not "{call.expand(call.arguments.subject)}".')
    spec = config.resolve(call.options)
    facts = gpu_counts.measure(spec)
    return console.answer(json.dumps(facts, indent=2)) if call.arguments.json else top.show_nodes(spec, facts)


@command("tensorboard", "jobs")
def _tensorboard(call: Call) -> None:
    """Serve TensorBoard for one job, or to compare several."""
    names = call.names(call.arguments.jobs)
    first, *others = finding.find_all(names, call.options) or [find_job(None, call.options)]
    hand_over(first.tensorboard(*others))


@command("debug", "job", "rank", "pod", "debugpy", "vscode", "json")
def _debug(call: Call) -> None:
    """Open the way to a job's debugger, and give the launch configuration for it."""
    local_port, port = call.value("--port", _ports) or (0, 0)
    if pod := _pod(call):
        port = port or DebugSession.usual_port
        session, target = pods.debug(config.resolve(call.options), pod, port, local_port), f"--pod {pod} --port {port}"
    else:
        job = call.job(of_anyone=True)
        session, target = job.debug(call.value("--rank", values.at_least(0)), local_port or port), job.name
    if call.arguments.vscode:
        console.note(f'"{session.launch_config["name"]}" is in {session.add_to_vscode()}.')
    facts = session.facts()
    hand_over(session, json.dumps(facts, indent=2) if call.arguments.json else instructions(facts, target))


@command("continue", "job")
def _continue(call: Call) -> None:
    """Let a job go on that waits for a debugger."""
    job = call.job()
    job.resume()
    console.answer(f"Job {job.name} goes on.")


@command("forward", "job", "port", "node", "pod")
def _forward(call: Call) -> None:
    """Lead a port of this machine's loopback to a port of a job or a pod."""
    local_port, port = call.value("--port", _ports, "The port")
    if pod := _pod(call):
        hand_over(pods.forward(config.resolve(call.options), pod, port, local_port))
    else:
        job, instance = call.job(), call.value("--instance", str)
        key = (job.folder.record.id, instance, port)
        hand_over(reuse_or_open(key, local_port, lambda: job.forward(port, local_port, instance)))


def _pod(call: Call) -> str | None:
    if call.arguments.pod and call.arguments.job:
        raise OptionError("Name a job or a --pod, not both.")
    pod: str | None = call.value("--pod", str)
    return pod


def _ports(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:([0-9]*):)?([0-9]+)", text)):
        raise ValueError(f'needs PORT or LOCAL:PORT, such as 6006 or 16006:6006, not "{text}"')
    return int(match[1] or 0), int(match[2])
