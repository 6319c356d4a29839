"""pandas."""

from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any

from ..imports import loaded
from ..variables import arrays
from ..variables.reducers import PROTOCOL
from ..variables.reducing import Outbound, Reduction
from . import Library, Setting

_FEW_OBJECTS = 100_000


class _OtherFrame:
    """Stands for the frames that share a block's memory, so that pandas copies it before it writes."""


def _reduce_frame(frame: Any, out: Outbound) -> Reduction:
    """A frame travels with its very arrays, so that it goes on sharing memory with those that were taken from it.

    Frames also share memory with one another until one is written to. Each block says whether that holds of it.
    The names of the block manager have been checked with pandas 2.2 and 3.1.
    """
    make, arguments, state, *_ = frame.__reduce_ex__(PROTOCOL)
    blocks = frame._mgr.blocks
    # A manager of its own is gone after the pickling, so a change to it shows as a change to the frame.
    copies = [block.make_block_same_class(_values_of(block)) for block in blocks]
    manager = type(frame._mgr).from_blocks(copies, [axis.view() for axis in frame._mgr.axes])
    # pandas loads attributes such as `df.name = "train"`, but does not save them.
    own = {name: value for name, value in vars(frame).items() if name[:1] != "_" and not hasattr(type(frame), name)}
    state = own | state | {"_mgr": manager} if type(state) is dict and "_mgr" in state else state
    return make, arguments, (state, [block.refs.has_reference() for block in blocks]), None, None, restore_frame


def _values_of(block: Any) -> Any:
    """Return a block's array, or a copy if it is Arrow's (never written into) or a few rows of many objects."""
    values = block.values
    array = values._ndarray if isinstance(values, loaded("pandas._libs.arrays.NDArrayBacked")) else values
    if not isinstance(array, loaded("numpy.ndarray")):
        return values.copy()
    is_thin = array.dtype.hasobject and arrays.whole_of(array).size > 2 * array.size + _FEW_OBJECTS
    return values.copy() if is_thin else values


def restore_frame(frame: Any, state: tuple[Any, list[bool]]) -> None:
    frame.__setstate__(state[0])
    for block, is_shared in zip(frame._mgr.blocks, state[1], strict=False):
        if is_shared:
            block.refs.add_index_reference(_OtherFrame)


def _write_progress_apply(pandas: Any, is_registered: bool) -> None:
    if is_registered:
        import_module("tqdm").tqdm.pandas()


def _read_options(pandas: Any) -> dict[str, Any]:
    """Read the options that have been changed, and one whose default depends on having a terminal."""
    config = import_module("pandas._config.config")
    options = {}
    for name, option in config._registered_options.items():
        if name not in config._deprecated_options:
            value = pandas.get_option(name)
            if value != option.defval or name == "display.max_columns":
                options[name] = value
    return options


def _write_options(pandas: Any, options: dict[str, Any]) -> None:
    for name, value in options.items():
        with suppress(KeyError):  # Another release of pandas.
            pandas.set_option(name, value)


def _difference(pandas: Any, before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    return _data_in({name: pandas.get_option(name) for name in before | after if before.get(name) != after.get(name)})


def _data_in(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out the functions, such as a `float_format`, which travel by `_functions`."""
    return {name: value for name, value in options.items() if type(value) is not FunctionType}


def _functions() -> dict[str, Any]:
    options = _read_options(import_module("pandas"))
    return {f"options.{name}": options[name] for name in options.keys() - _data_in(options).keys()}


LIBRARY = Library(
    values=_functions,
    settings={
        "pandas options": Setting(
            "pandas", lambda m: _data_in(_read_options(m)), _write_options, difference=_difference
        ),
        "tqdm.pandas()": Setting(
            "pandas", lambda m: hasattr(m.DataFrame, "progress_apply"), _write_progress_apply, comes_back=False
        ),
    },
    reducers={"pandas.core.generic.NDFrame": _reduce_frame},
)
