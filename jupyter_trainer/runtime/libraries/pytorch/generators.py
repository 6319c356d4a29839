"""torch's random generators: the CPU's and the GPUs'.

Until a process first uses a GPU, torch only queues the latest seed. A state that arrives takes that seed's place in the
queue. It then costs nothing in a job that uses no GPU, and a notebook that has none keeps it for the next job, unless
it is seeded meanwhile.
"""

import inspect
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...variables import placement, singletons
from ...variables.reducing import Outbound, Reduction
from . import devices

_KINDS = ("cuda", "xpu")

GpuState = tuple[int, dict[str, bytes]]
"""A seed for all GPUs of a kind, and the states of those that have gone on from it, by the notebook's names."""

_absent: dict[str, tuple[GpuState, bytes]] = {}
"""Each kind's latest state, if that had GPUs which this process lacks, and the state in which it left our first GPU."""


def read(torch: Any) -> tuple[int, bytes, dict[str, GpuState]]:
    gpus = {kind: _read_gpus(torch, kind) for kind in _KINDS if hasattr(torch, kind)}
    return torch.initial_seed(), _as_bytes(torch.get_rng_state()), {k: state for k, state in gpus.items() if state}


def write(torch: Any, state: tuple[int, bytes, dict[str, GpuState]]) -> None:
    seed, cpu, gpus = state
    if seed != torch.initial_seed():
        torch.manual_seed(seed)  # For the kinds of device that only take a seed.
    torch.set_rng_state(_as_tensor(torch, cpu))
    for kind in gpus.keys() & vars(torch).keys():
        getattr(torch, kind)._lazy_call(_Restore(torch, kind, gpus[kind]), seed_all=True)


@dataclass
class _Restore:
    torch: Any
    kind: str
    state: GpuState

    def __call__(self) -> None:
        seed, states = self.state
        generators = getattr(self.torch, self.kind).default_generators
        unused = dict(states)
        for index, generator in enumerate(generators):
            generator.manual_seed(seed)
            label = placement.renumbered(f"{self.kind}:{index}")
            unused.pop(label, None)
            if label in states:
                generator.set_state(_as_tensor(self.torch, states[label]))
        _absent[self.kind] = ((seed, unused), _as_bytes(generators[0].get_state()))


def _read_gpus(torch: Any, kind: str) -> GpuState | None:
    module = getattr(torch, kind)
    if not module.is_initialized():
        queued = [call for call, _ in filter(None, module._lazy_seed_tracker.get_calls())]
        if queued and not isinstance(queued[-1], _Restore):
            return inspect.getclosurevars(queued[-1]).nonlocals["seed"], {}
        return queued[-1].state if queued else None
    states = _states_of_absent_gpus(torch, kind)
    gpus = {f"{kind}:{index}": generator for index, generator in enumerate(module.default_generators)}
    # A GPU that stands for one of the notebook's goes last, and wins over the one that merely has its name.
    for device in sorted(gpus, key=lambda device: placement.renumbered(device) != device):
        states[placement.renumbered(device)] = _as_bytes(gpus[device].get_state())
    return module.initial_seed(), states


def _states_of_absent_gpus(torch: Any, kind: str) -> dict[str, bytes]:
    """Return the states that the last job has left for GPUs that are absent here, unless all were seeded since."""
    if kind not in _absent:
        return {}
    (seed, states), first_then = _absent[kind]
    first = getattr(torch, kind).default_generators[0]
    now, fresh = _as_bytes(first.get_state()), torch.Generator(first.device).manual_seed(first.initial_seed())
    is_seeded = first.initial_seed() != seed or first_then != now == _as_bytes(fresh.get_state())
    return {} if is_seeded else dict(states)


def reduce_generator(generator: Any, out: Outbound) -> Reduction | None:
    """A GPU's generator goes where that GPU's tensors go. torch would make it on the very device that it came from."""
    if isinstance(generator, _displaced_class()):
        label, state = generator.home, generator.state
    elif generator.device.type != "cpu":
        label, state = str(generator.device), (generator.device.type, _as_bytes(generator.get_state()))
    else:
        return singletons.reduce_global(generator, out)
    content = (generator.initial_seed(), state)
    return rebuild_generator, (placement.in_notebook(label),), content, None, None, restore_generator


@cache
def _displaced_class() -> Any:
    import torch

    class DisplacedGenerator(torch.Generator):  # type: ignore[misc]
        """Draws on the CPU for want of its GPU, and keeps the `state` of that for the next job until it is seeded."""

        home: str
        state: tuple[str, bytes] | None

        def manual_seed(self, seed: int) -> Any:
            self.state = None
            return super().manual_seed(seed)

    return DisplacedGenerator


def rebuild_generator(label: str) -> Any:
    import torch

    if device := placement.here(label, devices.count(label)):
        return torch.Generator(device)
    (generator := _displaced_class()()).home = label
    return generator


def restore_generator(generator: Any, content: tuple[int, tuple[str, bytes] | None]) -> None:
    import torch

    seed, state = content
    generator.manual_seed(seed)
    if isinstance(generator, _displaced_class()):
        generator.state = state
    elif state and state[0] == generator.device.type:
        generator.set_state(_as_tensor(torch, state[1]))


def _as_bytes(state: Any) -> bytes:
    return bytes(state.tolist())


def _as_tensor(torch: Any, state: bytes) -> Any:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
