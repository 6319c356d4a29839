"""Recognises models. Losing a new one is an error, where losing any other new value is a warning."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from ..folder.layout import Layout
from ..imports import loaded
from .references import Walker

NOT_ALL_HERE = "The cell ran, but its results are not all here."
"""This text begins the reason of a job that has failed only by losing a model or a change."""
_WEIGHTS = (
    *("torch.nn.Parameter", "flax.nnx.Param", "flax.training.train_state.TrainState"),
    *("xgboost.Booster", "lightgbm.Booster"),
)


def has_weights(obj: Any) -> bool:
    """Tell whether the object is a parameter, or a whole model in the manner of scikit-learn or Keras."""
    cls: type = type(obj)
    return _is_model_class(cls)


@lru_cache(maxsize=1024)
def _is_model_class(cls: type) -> bool:
    if issubclass(cls, tuple(map(loaded, _WEIGHTS))):
        return True
    methods = {name for base in cls.__mro__ for name in vars(base)}
    return {"fit", "predict"} <= methods and not methods.isdisjoint({"get_params", "get_weights"})


def weights_in(values: Iterable[Any], namespace: dict[str, Any]) -> set[int]:
    """Return the ids of the parameters and models that the values reach."""
    walk = Walker(namespace).walk(list(values))
    return {id(obj) for obj, _ in walk if has_weights(obj)}


def lost_by(job: Layout) -> str:
    """Give the reason for which a job fails although its cell has run, from its saved results. Empty if all is well."""
    if not job.results.exists():
        return ""
    with job.results.open("rb") as file:
        about = json.loads(file.readline())
    problems = [*about.get("losses", ()), *filter(None, [about.get("unread")])]
    return f"{NOT_ALL_HERE} {problems[0]}".replace("__result__", "result") if problems else ""
