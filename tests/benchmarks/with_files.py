"""The workloads of a project's files."""

import os

import pytest
import slow_link
from bench import cell_s
from elsewhere import ROUND_TRIP_S
from on_this_machine import ANSWERED, LOAD

CLASSES, IMAGES, IMAGE_BYTES, STEP_S = 50, 200, 4000, 0.001
EPOCH = f"""
import os, random, time
top = "IMAGES".lower()
paths = [os.path.join(where, name) for where, _, names in os.walk(top) for name in names]
random.shuffle(paths)
total = 0
for path in paths:
    with open(path, "rb") as file: total += len(file.read())
    time.sleep({STEP_S})
del paths, file
"""


def _write_images(folder):
    for number in range(CLASSES):
        (inner := folder / f"images/{number}").mkdir(parents=True)
        for image in range(IMAGES):
            (inner / f"{image}.jpg").write_bytes(os.urandom(IMAGE_BYTES))


def image_folder(bench):
    """Each job is cold, so that neither side has any of the images."""
    _write_images(bench.folder)
    copy, check = bench.folder.with_name("kubeconfig"), f"total == {CLASSES * IMAGES * IMAGE_BYTES}"
    with slow_link.delayed(os.environ["KUBECONFIG"], copy, ROUND_TRIP_S), pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(copy))
        with bench.kernel(LOAD) as kernel:
            bench.in_turn(
                bench.row("An epoch over 10,000 images whose path is computed, at 50 ms", "with `--include`", 1.2),
                lambda: cell_s(kernel, f"%%train -b kubernetes{EPOCH}", check),
                lambda: cell_s(kernel, f"%%train -b kubernetes --include images{EPOCH}", check),
            )


def large_project(bench):
    _write_images(bench.folder / "large")
    (bench.folder / "empty").mkdir()
    with bench.kernel(LOAD, "%cd large") as large, bench.kernel(LOAD, "%cd empty") as empty:
        bench.in_turn(
            bench.row("A trivial cell in a session in a pod, beside 10,000 files", "beside none"),
            lambda: cell_s(large, "%%train -b kubernetes --session large\nanswer = 42", ANSWERED),
            lambda: cell_s(empty, "%%train -b kubernetes --session empty\nanswer = 42", ANSWERED),
            5 * bench.rounds,
        )
