"""Seeded property test: a random notebook gives the same, whichever of its cells run in a session."""

import os
import random
from pathlib import Path

import devices
import pytest

GRAPHS = Path(__file__).with_name("graphs.py").read_text()
NAMES = "uvwxyz"
ROUNDS = int(os.environ.get("TEST_ROUNDS", 1))


def random_notebook(seed, length=24):
    dice, defined = random.Random(seed), set()
    cells = ["def extra(): return 0"]
    while len(cells) < length:
        new, number = dice.choice(NAMES), dice.randrange(10**6)
        a, b = (dice.choice(sorted(defined)) for _ in "ab") if defined else (None, None)
        kinds = [
            (f"{new} = grow({number})[0]", new),
            (f"{new} = [[], Plain()]; shake({number}, {new}, 5);", new),
            (f"{new} = [[], *shake({number}, [{a}, {b}], 8)]", new),
            (f"{new} = [[], *shake({number}, [{a}, {b}], 8)]", new),
            (f"shake({number}, [{a}], 12);", None),
            (f"shake({number}, [{a}], 12);", None),
            (f"{new} = {a}", new),
            (f"{new} = [[], random.Random({number}).choice(reachable({a}))]", new),
            (f"{a}.append(extra())", None),
            (f"def extra(): return {number} + len(globals().get({a!r}, ''))", None),
            (f"print(describe([{a}, {b}]))", None),
            (f"{a}.append(random.random().hex())", None),
            (f"{a}.append({number}); raise ValueError(len({a}))", None),
            (f"del {a}", None),
        ]
        code, assigned = dice.choice(kinds if defined else kinds[:2])
        defined = defined - {a} if code.startswith("del") else defined | {assigned} - {None}
        cells.append(code)
    return [*cells, f"print(describe([{', '.join(sorted(defined))}]))"]


def play(kernel, cells, first_lines, setup):
    kernel.run(f"%reset -f\n{GRAPHS}\nrandom.seed(0)\n{setup}")
    played = [kernel.attempt(first + code) for first, code in zip(first_lines, cells, strict=True)]
    return [(code, cell.stdout, cell.error, cell.warnings) for code, cell in zip(cells, played, strict=True)]


def compare(kernel, seed, setup=""):
    cells, dice = random_notebook(seed), random.Random(f"where {seed}")
    options = f"%%train --session s{seed} --keep-above {dice.choice([100, 400, 1500])}\n"
    first_lines = [options if dice.random() < 0.6 else "" for _ in cells]
    plain = play(kernel, cells, [""] * len(cells), setup)
    assert play(kernel, cells, first_lines, setup) == plain, [bool(line) for line in first_lines]
    kernel.run(f"%train end s{seed} --discard")


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6 * ROUNDS))])
def test_random_notebook(kernel, seed):
    compare(kernel, seed)


@pytest.mark.backends("docker", "podman", "kubernetes")
def test_random_notebook_elsewhere(kernel, backend):
    compare(kernel, 1000 + len(backend))


@pytest.mark.slow
def test_random_notebook_with_arrays_of_several_chunks(kernel):
    for seed in range(3000, 3000 + 2 * ROUNDS):
        compare(kernel, seed, "WIDTH = 100_000")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cuda", devices.REAL])
def test_random_notebook_with_a_devices_tensors(new_kernel, device):
    kernel = new_kernel(**devices.environment(device))
    for seed in range(2000, 2000 + 2 * ROUNDS):
        compare(kernel, seed, "import torch; DEVICE = 'cuda'")
