"""Finds the objects that a value reaches, and the path to each."""

import gc
from collections import deque
from collections.abc import Container, Iterable, Iterator
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from ..imports import loaded
from .bulk import of_classes

LEAVES = {int, float, complex, bool, str, bytes, type(None), FrameType, ModuleType}
_UNKNOWN = object()


def attributes(obj: Any) -> dict[str, Any]:
    """Read what is in an object's `__dict__` and slots, without running any of its code."""
    try:
        found = dict(object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        found = {}
    for cls in type(obj).__mro__:
        if "__slots__" in vars(cls):
            for name, slot in vars(cls).items():
                if isinstance(slot, MemberDescriptorType):
                    try:
                        found[name] = slot.__get__(obj)
                    except AttributeError:
                        continue
    return found


def living(classes: Any) -> list[Any]:
    """Return all objects of those classes, but for what a warm server has imported."""
    return of_classes(gc.get_objects(), lambda cls: issubclass(cls, classes))


def is_leaf(tensor: Any) -> bool:
    """torch raises instead for one part of a `split` whose whole has been written to since."""
    try:
        return bool(tensor.is_leaf)
    except RuntimeError:
        return False


class Walker:
    """Walks object graphs, but not into modules, the notebook's namespace or imported classes."""

    def __init__(self, namespace: dict[str, Any], *, into_classes: bool = False) -> None:
        self._namespace = namespace
        self._into_classes = into_classes

    def children(self, obj: Any) -> list[Any]:
        kind = type(obj)
        if kind is FunctionType:
            return [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, obj.__dict__]
        if issubclass(kind, type):
            is_ours = obj.__module__ in ("__main__", self._namespace.get("__name__"))
            return [*vars(obj).values(), *obj.__bases__] if self._into_classes and is_ours else []
        if obj is self._namespace:
            return []
        found = gc.get_referents(obj)
        # These two hold references that the garbage collector does not report.
        if kind.__name__ == "ndarray" and obj.dtype == object:
            found += [*obj.flat, obj.base]
        elif kind.__module__.startswith("torch") and issubclass(kind, loaded("torch.Tensor")) and is_leaf(obj):
            found.append(obj.grad)
        return found

    def walk(self, root: Any, skip: Container[int] = ()) -> Iterator[tuple[Any, Any]]:
        """Yield each object that `root` reaches, nearest first, with the one that it was reached from."""
        seen = {id(root)}
        queue = deque([(root, None)])
        while queue:
            obj, parent = queue.popleft()
            yield obj, parent
            for child in self.children(obj) if type(obj) not in LEAVES else ():
                if type(child) not in LEAVES and id(child) not in seen and id(child) not in skip:
                    seen.add(id(child))
                    queue.append((child, obj))

    def reaching(self, values: Iterable[tuple[Any, Any]], targets: Container[int]) -> list[Any]:
        """Return the keys of those (key, value) pairs whose value reaches an object with its id in `targets`."""
        keys = []
        clear: set[int] = set()
        for key, value in values:
            visited = []
            for obj, _ in self.walk(value, skip=clear):
                if id(obj) in targets:
                    keys.append(key)
                    break
                visited.append(id(obj))
            else:
                clear.update(visited)
        return keys

    def path(self, name: str, value: Any, target: Any) -> str | None:
        """Return an expression such as `cfg.db["lock"]` for `target`, if the variable reaches it."""
        parents = {}
        for obj, parent in self.walk(value):
            parents[id(obj)] = parent
            if obj is target:
                chain = [obj]
                while chain[-1] is not value:
                    chain.append(parents[id(chain[-1])])
                return name + _spell(chain[::-1])
        return None

    def locate(self, variables: dict[str, Any], target: Any) -> str | None:
        """Return the shortest `path` from any of the variables."""
        paths = (self.path(name, value, target) for name, value in variables.items())
        return min(filter(None, paths), key=lambda path: ("<" in path, len(path)), default=None)


def _spell(chain: list[Any]) -> str:
    text, at = "", 0
    while at < len(chain) - 1:
        # An attribute is one or two links away, by whether the object's `__dict__` is a link of its own.
        for distance, child in enumerate(chain[at + 1 : at + 3], 1):
            if step := _attribute(chain[at], child):
                at += distance
                break
        else:
            step = _item(chain[at], chain[at + 1])
            at += 1
        text += step
    return text


def _attribute(parent: Any, child: Any) -> str:
    if child is type(parent):
        return ".__class__"
    named = dict(vars(parent)) if isinstance(parent, type) else attributes(parent)
    if type(parent) is FunctionType:
        for name, cell in zip(parent.__code__.co_freevars, parent.__closure__ or (), strict=True):
            named[f"<closure>.{name}"] = cell
    return next((f".{name}" for name, value in named.items() if value is child), "")


def _item(parent: Any, child: Any) -> str:
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(parent, dict):
        items = dict.items(parent)
    elif isinstance(parent, (list, tuple, deque)):
        items = enumerate(parent)
    if isinstance(parent, dict) and any(key is child for key in dict.keys(parent)):
        return ".<a key>"
    key = next((key for key, value in items if value is child), _UNKNOWN)
    return "" if key is _UNKNOWN else f"[{key!r:.60}]"
