"""Mixed precision: `GradScaler` and `autocast`. Checked with torch 2.13.

Made where there is no CUDA, both switch themselves off and drop their arguments. We note those, and switch the object
on again in a job that has a GPU.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from functools import wraps
from typing import TYPE_CHECKING, Any

from ....errors import TrainerError
from ...imports import loaded, when_imported
from ...variables.references import living
from .. import Arrival, among

if TYPE_CHECKING:
    from ...variables.reducing import Outbound, Reduction

SCALER, _AUTOCAST = "torch.amp.GradScaler", "torch.amp.autocast"
_ASKS = "torch.cuda.amp.common"
_ARGUMENTS = "_jupyter_trainer_arguments"
"""The attribute with the arguments of an object that has switched itself off. They are None if it was not seen."""


def watch() -> None:
    """Note the arguments from now on, and mark the objects that have already switched off. May be repeated."""
    if _ASKS in sys.modules and not hasattr(sys.modules[_ASKS].amp_definitely_not_available, "__wrapped__"):
        for obj in living((loaded(SCALER), loaded(_AUTOCAST))):
            is_off = not obj._enabled and "cuda" in (vars(obj).get("device"), vars(obj).get("_device"))
            if is_off and not sys.modules["torch"].cuda.is_available():
                vars(obj)[_ARGUMENTS] = None
    note_arguments()


def note_arguments() -> None:
    when_imported(_ASKS, _wrap_question)


def _wrap_question(module: Any) -> None:
    """Both constructors ask this one function. Wrapping them instead would show to TorchScript and to Dynamo."""
    ask = module.amp_definitely_not_available

    @wraps(ask)
    def ask_and_note() -> bool:
        if is_absent := ask():
            caller = sys._getframe(1)
            obj, names = caller.f_locals.get("self"), caller.f_code.co_varnames[1 : caller.f_code.co_argcount]
            if isinstance(obj, (loaded(SCALER), loaded(_AUTOCAST))):
                vars(obj)[_ARGUMENTS] = {name: caller.f_locals[name] for name in names}
        return bool(is_absent)

    if not hasattr(ask, "__wrapped__"):
        module.amp_definitely_not_available = ask_and_note


def settle(objects: list[Any], arrival: Arrival) -> None:
    for cls in (SCALER, _AUTOCAST) if arrival.is_job else ():
        for obj in among(objects, cls):
            if _ARGUMENTS not in vars(obj) or not sys.modules["torch"].cuda.is_available():
                continue
            if (arguments := vars(obj).pop(_ARGUMENTS)) is None:
                raise TrainerError(
                    f"The job was sent a {cls} that may have switched itself off for want of CUDA, before "
                    "`%load_ext jupyter_trainer`. Run the cell that makes it again, or make it inside this cell."
                )
            loaded(cls).__init__(obj, **arguments)


def reduce_scaler(scaler: Any, out: Outbound) -> Reduction | None:
    """Between `step` and `update`, torch refuses to pickle it, as it then knows its optimizers by their ids."""
    if not (states := vars(scaler).get("_per_optimizer_states")):
        return None
    optimizers = [(each, states[id(each)]) for each in living(loaded("torch.optim.Optimizer")) if id(each) in states]
    state = (vars(scaler) | {"_per_optimizer_states": states.default_factory}, optimizers)
    make, arguments = sys.modules["copyreg"].__newobj__, (type(scaler),)
    return make, arguments, state, None, None, restore_scaler


def restore_scaler(scaler: Any, state: tuple[dict[str, Any], list[tuple[Any, Any]]]) -> None:
    attributes, optimizers = state
    states = defaultdict(attributes["_per_optimizer_states"], {id(each): stage for each, stage in optimizers})
    vars(scaler).update(attributes, _per_optimizer_states=states)
