"""Seeded property test: a random notebook gives the same, wherever its cells run and whatever befalls its sessions."""

import os
import random
from pathlib import Path

import pytest

from tests.support import devices, graphs
from tests.support.kernel import eventually

GRAPHS = (Path(__file__).parents[1] / "support/graphs.py").read_text()
DEFINED = sorted({*vars(graphs)} - {name for name in vars(graphs) if name.startswith("_")})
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, 66, *(pytest.param(seed, marks=pytest.mark.thorough) for seed in range(1, 6 * ROUNDS) if seed != 66)]
)
def test_random_notebook(kernel, seed):
    compare(kernel, seed)


class EventfulRun:
    """Plays a notebook in plain cells, jobs and two sessions. Between cells, sessions end and kernels restart."""

    def __init__(self, new_kernel, seed, setup):
        self.new_kernel, self.dice, self.story = new_kernel, random.Random(f"events {seed}"), []
        self.kernel = new_kernel()
        self.titles = [f"{letter}{seed}" for letter in "ab"]
        self.limits = {title: self.dice.choice([100, 400, 1500]) for title in self.titles}
        self.do(f"{GRAPHS}\nrandom.seed(0)\n{setup}")
        self.story.clear()

    def do(self, code):
        self.story.append(code)
        cell = self.kernel.attempt(code)
        assert (cell.error, cell.warnings) == (None, ""), "\n".join(map(repr, self.story))
        return cell

    def first_line(self, title, idle="30m"):
        return f"%%train --session {title} --keep-above {self.limits[title]} --keep-warm {idle}"

    def status(self, title):
        return {row["name"]: row["status"] for row in self.kernel.command("sessions")}.get(title)

    def play(self, code):
        title = self.dice.choice(self.titles)
        is_silent = not any(word in code for word in ("print", "raise"))
        first = self.dice.choice(
            [
                *["", "%%train\n"],
                *["", f"{self.first_line(title)} --background --as job\n" if is_silent else ""],
                *[f"{self.first_line(title)}\n"] * 4,
                f"{self.first_line(title, '0')}\n",  # The next cell may come while it is saving.
            ]
        )
        self.story.append(first + code)
        cell = self.kernel.attempt(first + code)
        if "--background" in first and not cell.error:
            self.do("globals().pop('job').wait();")
        return code, cell.stdout, cell.error, cell.warnings

    def end(self, title):
        if self.status(title):
            self.do(f"%train end {title}")

    def idle(self, title):
        self.do(f"{self.first_line(title, '0')}\npass")
        eventually(lambda: self.status(title) in ("Saved", None))

    def restart(self, title):
        """One session is given all variables first. The new kernel must then get from it what the old one had."""
        names = self.kernel.value(f"[name for name in {[*NAMES, 'extra', *DEFINED]} if name in globals()]")
        self.do("%train fetch")
        for other in set(self.titles) - {title}:
            if self.status(other):
                self.do(f"%train end {other} --discard")
        state = self.kernel.value("random.getstate()")
        fate = self.dice.choice(["lives", "lives", "is ended", "idles"])
        self.do(f"{self.first_line(title, '4s' if fate == 'idles' else '30m')} --in {','.join(names)}\npass")
        self.kernel.kill()
        self.story.append(f"# The kernel is restarted, and the session {fate}.")
        self.kernel = self.new_kernel()
        if fate == "is ended":
            self.end(title)
        elif fate == "idles":
            eventually(lambda: self.status(title) == "Saved")
        self.do(self.dice.choice([f"%train fetch --session {title}", f"{self.first_line(title)}\npass"]))
        self.do(f"__import__('random').setstate((3, {tuple(state[1])}, None))")
        self.story.pop()

    def let_something_happen(self):
        (event,) = self.dice.choices([None, self.end, self.idle, self.restart], [20, 2, 1, 1])
        if event:
            event(self.dice.choice(self.titles))


def compare_eventful(kernel, new_kernel, seed, setup=""):
    cells = random_notebook(seed)
    plain, run = play(kernel, cells, [""] * len(cells), setup), EventfulRun(new_kernel, seed, setup)
    for code, expected in zip(cells, plain, strict=True):
        assert run.play(code) == expected, "\n".join(map(repr, run.story))
        run.let_something_happen()


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.thorough] * (seed != 4003)) for seed in range(4000, 4000 + 4 * ROUNDS)],
)
def test_eventful_notebook(kernel, new_kernel, seed):
    compare_eventful(kernel, new_kernel, seed)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(6000, 6000 + ROUNDS))
def test_eventful_notebook_with_arrays_of_several_chunks(kernel, new_kernel, seed):
    compare_eventful(kernel, new_kernel, seed, "WIDTH = 100_000")


@pytest.mark.thorough
@pytest.mark.backends("docker", "ssh", "slurm")
@pytest.mark.usefixtures("libraries")
def test_eventful_notebook_elsewhere(kernel, new_kernel, backend):
    compare_eventful(kernel, new_kernel, 5000 + len(backend))


@pytest.mark.backends("docker", "podman", "kubernetes")
@pytest.mark.thorough
def test_random_notebook_elsewhere(kernel, backend):
    compare(kernel, 1000 + len(backend))


@pytest.mark.thorough
def test_random_notebook_with_arrays_of_several_chunks(kernel):
    for seed in range(3000, 3000 + 2 * ROUNDS):
        compare(kernel, seed, "WIDTH = 100_000")


@pytest.mark.parametrize("device", ["cuda", devices.REAL])
@pytest.mark.thorough
def test_random_notebook_with_a_devices_tensors(new_kernel, device):
    kernel = new_kernel(**devices.environment(device))
    for seed in range(2000, 2000 + 2 * ROUNDS):
        compare(kernel, seed, "import torch; DEVICE = 'cuda'")
