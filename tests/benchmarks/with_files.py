"""The workloads of a project's files."""

import os
import shlex
import subprocess
from functools import partial

import pytest
import slow_link
from bench import cell_s, peak_mb, seconds
from elsewhere import ROUND_TRIP_S
from on_this_machine import ANSWERED, LOAD, everyone

from tests.support.backends import SSH_CONFIG, configure, host_of, ssh, where
from tests.support.hosts import folder_on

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


LIST_ALL = "import os; count = len(os.listdir('data')); open('count.txt', 'w').write(str(count));"


def _write_files(folder, count):
    (folder / "data").mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / f"data/{number}.bin").write_bytes(os.urandom(IMAGE_BYTES))


def _with_rsync(folder, there):
    host, login = host_of("ssh"), ["ssh", "-oControlPath=none", *(["-F", SSH_CONFIG] if SSH_CONFIG else [])]
    subprocess.check_call(["rsync", "-a", "-e", shlex.join(login), f"{folder}/", f"{host}:{there}"])
    subprocess.check_call([*login, host, f"cd {there} && python3 -c {shlex.quote(LIST_ALL)}"])
    subprocess.check_call(["rsync", "-a", "-e", shlex.join(login), f"{host}:{there}/", folder])


def many_files(bench):
    def new_files():
        kernel.run("%train clean --all")
        ssh(host_of("ssh"), f"rm -rf {there}/*")
        _write_files(bench.folder, 20_000)
        os.sync()

    def one_change():
        (bench.folder / "data/7.bin").write_bytes(os.urandom(IMAGE_BYTES))

    def ours(change):
        change()
        return cell_s(kernel, f"%%train\n{LIST_ALL}", "count == 20_000")

    def theirs(change):
        change()
        return seconds(_with_rsync, bench.folder, there)

    configure(backend="ssh", **where("ssh"))
    with bench.kernel(LOAD) as kernel, folder_on(host_of("ssh")) as there:
        for work, target, change in (
            ("20,000 new files of 4 kB to an SSH host", 1.5, new_files),
            ("The same, with one changed", 0.5, one_change),
        ):
            row = bench.row(work, "`rsync -a`, `ssh`, `rsync -a`", target)
            bench.in_turn(row, partial(ours, change), partial(theirs, change))
        kernel.run("%train clean --all")


def ten_times_the_files(bench):
    time, memory = (
        bench.row("Ten times the new files", "20,000", 10),
        bench.row("The kernel's peak memory for that", "20,000", 10, "MB"),
    )
    configure(backend="ssh", **where("ssh"))
    for count, side in ((20_000, "theirs"), (200_000, "ours")) * bench.rounds:
        _write_files(bench.folder / side, count)
        os.sync()
        with bench.kernel(LOAD, f"%cd {side}", "%%train --exclude data\npass") as kernel:
            run = partial(cell_s, kernel, f"%%train\n{LIST_ALL}", f"count == {count}")
            getattr(memory, side).append(
                peak_mb(lambda run=run, side=side: getattr(time, side).append(run()), everyone(kernel))
            )
            kernel.run("%train clean --all")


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
