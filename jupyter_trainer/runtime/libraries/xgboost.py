"""XGBoost."""

import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

from ..variables.reducing import Outbound, Reduction
from . import Library, Setting


def _reduce_matrix(matrix: Any, out: Outbound) -> Reduction | None:
    """Reduce a plain `DMatrix`, the only kind that can be saved."""
    if type(matrix) is not import_module("xgboost").DMatrix:
        return None
    with tempfile.TemporaryDirectory() as folder:
        matrix.save_binary(path := Path(folder, "matrix.buffer"))
        return rebuild_matrix, (path.read_bytes(),)


def rebuild_matrix(data: bytes) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "matrix.buffer")).write_bytes(data)
        return import_module("xgboost").DMatrix(path)


def _refill_matrix(matrix: Any, changed: Any) -> None:
    """Each frees the memory behind its handle, so they trade."""
    matrix.handle, changed.handle = changed.handle, matrix.handle


def _read(xgboost: Any) -> dict[str, Any]:
    return {"verbosity": xgboost.get_config()["verbosity"]}


LIBRARY = Library(
    settings={"xgboost": Setting("xgboost", _read, lambda m, options: m.set_config(**options))},
    reducers={"xgboost.DMatrix": _reduce_matrix},
    refills={"xgboost.DMatrix": _refill_matrix},
)
