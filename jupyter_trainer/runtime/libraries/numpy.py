"""NumPy."""

from typing import Any

from ..variables import arrays, singletons
from . import Library, Setting


def _read_generator(random: Any) -> list[Any]:
    return [part.tolist() if hasattr(part, "tolist") else part for part in random.get_state()]


def _read_printing(numpy: Any) -> dict[str, Any]:
    return {key: value for key, value in numpy.get_printoptions().items() if isinstance(value, (int, float, str))}


def _write_printing(numpy: Any, options: dict[str, Any]) -> None:
    """Set the options, and keep the formatter. That may be the notebook's function, so `unlisted` carries it."""
    numpy.set_printoptions(**options, formatter=numpy.get_printoptions()["formatter"])


LIBRARY = Library(
    settings={
        "numpy random": Setting("numpy.random", _read_generator, lambda random, state: random.set_state(tuple(state))),
        "numpy printing": Setting("numpy", _read_printing, _write_printing),
        "numpy errors": Setting("numpy", lambda m: m.geterr(), lambda m, modes: m.seterr(**modes)),
    },
    reducers={"numpy.random.RandomState": singletons.reduce_global, "numpy.ndarray": arrays.reduce_array},
)
