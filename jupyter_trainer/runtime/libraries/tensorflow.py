"""TensorFlow: its global seed, and whether its operations are deterministic."""

from typing import Any

from . import Library, Setting

_CONTEXT = "tensorflow.python.eager.context"


def _read_seed(module: Any) -> tuple[int, Any] | None:
    """Each random operation takes its own seed from the context's private generator."""
    context = module.context()
    return None if context._seed is None else (context._seed, context._rng.getstate())


def _write_seed(module: Any, state: tuple[int, Any] | None) -> None:
    if state and state != _read_seed(module):
        module.set_global_seed(state[0])
        module.context()._rng.setstate(state[1])


def _write_determinism(config: Any, is_on: bool) -> None:
    (config.enable_op_determinism if is_on else config.disable_op_determinism)()


LIBRARY = Library(
    settings={
        "TensorFlow's seed": Setting(_CONTEXT, _read_seed, _write_seed),
        "TensorFlow's determinism": Setting(
            "tensorflow.python.framework.config", lambda config: config.is_op_determinism_enabled(), _write_determinism
        ),
    }
)
