"""pandas."""

from contextlib import suppress
from importlib import import_module
from types import FunctionType
from typing import Any

from ..variables.reducers import PROTOCOL
from ..variables.reducing import Outbound, Reduction
from . import Library, Setting


def _reduce_frame(frame: Any, out: Outbound) -> Reduction:
    """Frames share memory until one is written to, so theirs is never written into in place."""
    make, arguments, state, *rest = frame.copy(deep=True).__reduce_ex__(PROTOCOL)
    # pandas loads attributes such as `df.name = "train"`, but does not save them.
    own = {name: value for name, value in vars(frame).items() if name[:1] != "_" and not hasattr(type(frame), name)}
    return make, arguments, own | state if type(state) is dict and "_typ" in state else state, *rest


def _write_progress_apply(pandas: Any, is_registered: bool) -> None:
    if is_registered:
        import_module("tqdm").tqdm.pandas()


def _read_options(pandas: Any) -> dict[str, Any]:
    """Those that have been changed, and one whose default depends on having a terminal."""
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
    """A notebook's function, as for `float_format`, travels among the `_functions`."""
    return {name: value for name, value in options.items() if type(value) is not FunctionType}


def _functions() -> dict[str, Any]:
    options = _read_options(import_module("pandas"))
    return {f"options.{name}": options[name] for name in options.keys() - _data_in(options).keys()}


LIBRARY = Library(
    values=_functions,
    settings={
        "pandas options": Setting(
            "pandas", lambda m: _data_in(_read_options(m)), _write_options, comes_back=True, difference=_difference
        ),
        "tqdm.pandas()": Setting("pandas", lambda m: hasattr(m.DataFrame, "progress_apply"), _write_progress_apply),
    },
    reducers={"pandas.core.generic.NDFrame": _reduce_frame},
)
