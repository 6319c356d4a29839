"""TorchScript modules and functions, which refuse to be pickled. Checked with torch 2.13."""

import hashlib
import io
import weakref
from typing import Any

from ...variables.reducing import Outbound, Reduction

_archives: weakref.WeakKeyDictionary[Any, bytes] = weakref.WeakKeyDictionary()
"""Each as it was first saved or loaded. Its code cannot change, and a module's tensors travel beside it."""


def reduce_module(module: Any, out: Outbound) -> Reduction:
    import torch

    if module not in _archives:
        torch.jit.save(module, file := io.BytesIO())
        _archives[module] = file.getvalue()
    state = {}
    for prefix, inner in module.named_modules():
        tensors = [*inner.named_parameters(recurse=False), *inner.named_buffers(recurse=False)]
        state[prefix] = dict(tensors) | ({"training": inner.training} if inner._c.hasattr("training") else {})
    return rebuild_module, (_archives[module],), state, None, None, restore_module


def rebuild_module(archive: bytes) -> Any:
    import torch

    module = torch.jit.load(io.BytesIO(archive), map_location="cpu")
    _archives[module] = archive
    return module


def restore_module(module: Any, state: dict[str, dict[str, Any]]) -> None:
    """Give the module the very tensors that its optimizer has."""
    for prefix, inner in module.named_modules():
        for name, value in state[prefix].items():
            inner._c.setattr(name, value)


def reduce_function(function: Any, out: Outbound) -> Reduction:
    """torch saves it as a module's `forward`, without its name and its defaults."""
    if function not in _archives:
        _archives[function] = function.save_to_buffer()
    defaults = {each.name: each.default_value for each in function.schema.arguments if each.has_default_value()}
    return rebuild_function, (_archives[function], function.name, tuple(defaults.items()))


def rebuild_function(archive: bytes, name: str, defaults: tuple[tuple[str, Any], ...]) -> Any:
    import torch

    module = torch.jit.load(io.BytesIO(archive))
    graph = module.forward.inlined_graph
    graph.eraseInput(0)
    # What calls it is saved with it, under a full name that no other function may have.
    bare = torch._C._create_function_from_graph(f"__torch__.f{hashlib.sha256(archive).hexdigest()[:16]}.{name}", graph)
    function = _with_defaults(bare, dict(defaults)) if defaults else bare
    # Its graph refers to what these own, and does not keep that alive.
    function._jupyter_trainer_parts = (module, bare) if defaults else module
    _archives[function] = archive
    return function


def _with_defaults(function: Any, defaults: dict[str, Any]) -> Any:
    """Only compiling gives a function defaults, so compile one that calls it."""
    import torch

    arguments = function.schema.arguments
    parameters = ", ".join(f"{each.name}: {each.type.annotation_str}" for each in arguments)
    source = f"def {function.name}({parameters}):\n    return inner_({', '.join(each.name for each in arguments)})\n"
    tree, scope = torch._C._parse_source_def(source), {"inner_": function}
    defaults = {name: tuple(value) if type(value) is list else value for name, value in defaults.items()}
    return torch._C._jit_script_compile(f"__torch__.{function.name}", tree, scope.get, defaults)
