"""Random object graphs, random changes to them, and a description that shows every value and alias.

The property test runs this text as a notebook cell, so these are notebook classes and functions.
"""

import collections
import dataclasses
import random

import numpy as np

DEVICE = None
"""If the notebook sets one, and imports torch, the graphs have its tensors in place of arrays."""
torch = None
WIDTH = None
"""If the notebook sets one, each element of an array is a row of that many."""


def is_array(node):
    return isinstance(node, torch.Tensor if DEVICE else np.ndarray)


def new_array(length):
    if WIDTH:
        return np.arange(length)[:, None].repeat(WIDTH, 1)
    return torch.arange(length, device=DEVICE) if DEVICE else np.arange(length)


def some_view(dice, array):
    """torch has no negative strides."""
    return array[dice.choice([np.s_[1:], np.s_[:-1] if DEVICE else np.s_[::-1], np.s_[::2]])]


def shares_memory(one, other):
    return torch._C._is_alias_of(one, other) if DEVICE else np.shares_memory(one, other)


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


@dataclasses.dataclass(eq=False)
class Record:
    a: object = None


class Restoring:
    def __getstate__(self):
        return {"held": list(vars(self).items())}

    def __setstate__(self, state):
        vars(self).update(state["held"])


OBJECTS = (Plain, Slotted, Record, Restoring)
MAPPINGS = (dict, collections.OrderedDict, lambda: collections.defaultdict(list))


def closure(value):
    def swap(*new):
        nonlocal value
        if new:
            (value,) = new
        return value

    return swap


def children(node):
    if isinstance(node, dict):
        return list(node.items())
    if isinstance(node, (list, tuple, collections.deque)):
        return list(enumerate(node))
    if isinstance(node, OBJECTS):
        return [(name, getattr(node, name)) for name in "abc" if hasattr(node, name)]
    return [("held", node())] if callable(node) else []


def reachable(roots):
    found, pending = {}, list(roots)
    for node in pending:
        if not isinstance(node, (int, str)) and node is not None and id(node) not in found:
            found[id(node)] = node
            pending += [child for _, child in children(node)]
    return list(found.values())


def some_value(dice, nodes):
    def old():
        return dice.choice(nodes) if nodes else 0

    arrays = [node for node in nodes if is_array(node) and len(node) > 1]
    return dice.choice(
        [
            lambda: dice.randrange(1000),
            lambda: f"text {dice.random()}",
            old,
            old,
            lambda: [old(), 1],
            lambda: (old(), old()),
            lambda: collections.deque([old()], 3),
            lambda: {dice.randrange(9)},
            lambda: bytearray(b"ab"),
            lambda: dice.choice(MAPPINGS)(),
            lambda: dice.choice(OBJECTS)(),
            lambda: dice.choice(OBJECTS)(),
            lambda: closure(old()),
            lambda: new_array(dice.randrange(2, 9)),
            lambda: some_view(dice, dice.choice(arrays)) if arrays else 0,
        ]
    )()


def change(dice, node, value):
    key, removes = dice.choice("abc"), dice.random() < 0.25
    if isinstance(node, dict):
        node.pop(key, None)
        if not removes:
            node[key] = value
    elif isinstance(node, (list, collections.deque)):
        node.pop() if removes and node else node.append(value)
        node.reverse()
    elif isinstance(node, set):
        node ^= {dice.randrange(9)}
    elif isinstance(node, bytearray):
        node.append(dice.randrange(256))
    elif is_array(node):
        node[dice.randrange(len(node))] += dice.randrange(1, 99)
    elif isinstance(node, OBJECTS):
        setattr(node, key, value)
        if removes and not isinstance(node, Record):
            delattr(node, key)
    elif callable(node):
        node(value)


def shake(seed, roots, times):
    """Change what `roots` reach, and return a new value that may share with it."""
    dice = random.Random(seed)
    for _ in range(times):
        nodes = reachable(roots)
        change(dice, dice.choice(nodes), some_value(dice, nodes))
    return [some_value(dice, reachable(roots)) for _ in range(3)]


def grow(seed):
    """Roots for the cell to use, and other references into the same graph, which the cell never names."""
    roots = [[], {}, Plain()]
    shake(seed, roots, 60)
    nodes = reachable(roots)
    return roots, random.Random(seed).sample(nodes, len(nodes) // 2)


def describe(roots):
    nodes = reachable(roots)
    numbers = {id(node): number for number, node in enumerate(nodes)}
    arrays = [node for node in nodes if is_array(node)]

    def content(node):
        if is_array(node):
            aliases = [numbers[id(other)] for other in arrays if shares_memory(node, other)]
            return (node.sum(1) if WIDTH else node).tolist(), node.device, aliases
        if isinstance(node, (set, bytearray)):
            return sorted(node) if isinstance(node, set) else list(node)
        return [(key, f"#{numbers[id(child)]}" if id(child) in numbers else child) for key, child in children(node)]

    return [f"#{number} {type(node).__name__} {content(node)}" for number, node in enumerate(nodes)]
