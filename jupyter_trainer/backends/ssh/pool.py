"""Chooses among more `--host`s than a job has nodes."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from ... import console
from ...errors import TrainerError
from ...options.spec import JobSpec
from .. import asking
from ..capabilities import Place


def places(spec: JobSpec, ask: Callable[[str], dict[str, Any]]) -> list[Place]:
    """Put the hosts that answer into groups for one job each, those with the most room first.

    `ask` gives what a host has: its `cores`, the `workers` of ours that run there, and its `free_gpus`.
    """

    def room_on(host: str) -> tuple[int, float] | TrainerError:
        """Count the nodes that fit there now. Among equals, the host that is least busy is taken."""
        try:
            facts = ask(host)
        except (TrainerError, OSError) as error:
            return error if isinstance(error, TrainerError) else TrainerError(f"{host}: {error}")
        if spec.gpus and (facts["free_gpus"] or not spec.no_gpu_check):
            return facts["free_gpus"] // spec.gpus, -facts["workers"]
        return max(1, facts["cores"] // spec.processes_per_node - facts["workers"]), -facts["workers"]

    hosts = list(spec.extra["host"])
    with ThreadPoolExecutor(len(hosts)) as threads, asking.attended():
        asked = {host: threads.submit(copy_context().run, room_on, host) for host in hosts}
        answers = {host: asking.wait(answer) for host, answer in asked.items()}
    rooms = {host: answer for host, answer in answers.items() if not isinstance(answer, TrainerError)}
    errors = {host: answer for host, answer in answers.items() if isinstance(answer, TrainerError)}
    size = min(spec.size, len(hosts))
    if len(rooms) < size:
        raise next(iter(errors.values()))
    for host, error in errors.items():
        console.warn(f"{host} is left out of the pool. {error}")
    ranked = sorted(rooms, key=rooms.__getitem__, reverse=True) if size < len(hosts) else hosts
    groups = [ranked[start : start + size] for start in range(0, len(ranked) - size + 1, size)]
    nodes_each = -(-spec.size // size)
    return [Place({"host": group}, min(rooms[host][0] for host in group) // nodes_each) for group in groups]
