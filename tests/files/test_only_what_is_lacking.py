"""Files cross the link once, and each job still sees exactly the notebook's."""

import os
import random
import subprocess
import time
import zipfile

import pytest

from jupyter_trainer import console
from jupyter_trainer.capture.files.known_packs import Settled, packer_for
from jupyter_trainer.runtime.folder import packing
from jupyter_trainer.runtime.folder.members import Archive
from tests.faults.test_cut_links import CUTTING
from tests.files.test_unsent_files import AT
from tests.support.backends import host_of, ssh
from tests.support.hosts import own_home

COUNT, SIZE, MB = 1500, 8000, 10**6
DIGEST = """
import hashlib, os
def digest(top):
    names = sorted(os.path.join(where, each) for where, inner, names in os.walk(top) for each in inner + names)
    contents = [(each, os.path.isfile(each) and open(each, "rb").read()) for each in names]
    return hashlib.sha256(repr(contents).encode()).hexdigest()
"""
on_lasting_disks = pytest.mark.backends("ssh", "slurm", "kubernetes")


def write_many(top, count=COUNT):
    for number in range(count):
        (top / str(number % 5)).mkdir(parents=True, exist_ok=True)
        (top / f"{number % 5}/{number}.bin").write_bytes(os.urandom(SIZE))


def used_by(folder):
    return int(subprocess.check_output(["du", "-sb", folder]).split()[0])


@pytest.fixture
def sent_by(new_kernel, backend):
    """Runs a cell as a job, checks its digest of `top` against the notebook's, and gives the bytes that it sent."""
    kernel = new_kernel()
    kernel.run(f"{CUTTING}{AT}{DIGEST}")

    def run(top, then=""):
        storage = "--storage training-data" if backend == "kubernetes" else ""
        kernel.run(f"passed['up'] = 0; expected = digest({top})")
        cell = kernel.run(f"%%train {storage}\nseen = digest({top})\n{then}")
        assert (kernel.value("seen == expected"), cell.warnings) == (True, "")
        return kernel.value("passed['up']")

    return run


@on_lasting_disks
def test_later_jobs_are_sent_only_what_has_changed_and_take_no_room_here(sent_by, folder, home):
    write_many(folder / "data")
    assert sent_by("'data'") > COUNT * SIZE
    before = used_by(home)
    (folder / "data/1/1.bin").write_bytes(os.urandom(SIZE))
    (folder / "data/2/2.bin").unlink()
    # It leaves behind all that a later job's tree must not have.
    spoil = (
        "os.mkdir('data/__PYCACHE__'.lower()); os.mkfifo('data/PIPE'.lower()); open('data/new', 'w').close()\n"
        "with open('data/3/3.bin', 'r+b') as file: file.write(b'spoilt')\ndel file"
    )
    assert sent_by("'data'", spoil) < COUNT * SIZE / 3
    (folder / "data/3/3.bin").write_bytes(os.urandom(SIZE))
    (folder / "data/new").unlink()
    assert sent_by("'data'") < COUNT * SIZE / 3
    assert used_by(home) - before < COUNT * SIZE / 2


@on_lasting_disks
def test_what_a_job_wrote_or_fetched_is_not_sent_to_the_next(sent_by, folder):
    write_many(folder / "data")
    making = f"os.mkdir('run'); at('RUN/WEIGHTS').write_bytes(os.urandom({10 * MB}))\n"
    making += f"for n in range({COUNT}): at(f'RUN/Z{{n}}').write_bytes(os.urandom({SIZE}))"
    assert sent_by("'DATA'.lower()", making) > COUNT * SIZE
    assert sent_by("'run'") < 4 * MB
    assert sent_by("'RUN'.lower()") < 6 * MB
    assert sent_by("'DATA'.lower()") < COUNT * SIZE / 3


@pytest.mark.backends("ssh")
def test_stores_on_a_host_keep_within_their_cap(new_kernel, folder, tmp_path):
    with own_home(host_of("ssh"), tmp_path) as (there, env):
        kernel = new_kernel(**env)
        for _ in range(4):
            write_many(folder / "data", 600)
            kernel.run("%%train --store-size 8M\nimport os; os.listdir('data');")
        kernel.run("%%train --store-size 40M\nimport os; os.listdir('data');")
        sizes = ssh(host_of("ssh"), f"cd {there}/.jupyter-trainer; du -sb data data-trees").split()[::2]
        assert [600 * SIZE <= int(size) <= 8.1 * MB for size in sizes] == [True, True], sizes
        kernel.run("%train clean --all")
        assert ssh(host_of("ssh"), f"ls -A {there}") == ""


@pytest.mark.backends("folders")
def test_saved_job_has_the_files_that_it_wrote_and_none_that_it_was_sent(kernel, folder, tmp_path):
    (folder / "private.bin").write_bytes(private := os.urandom(2 * MB))
    kernel.run("%%train --name run\nimport os\nopen('made', 'wb').write(b'm' * os.path.getsize('private.bin'));")
    kernel.run(f"%train save run -o {tmp_path}/run.zip")
    with zipfile.ZipFile(tmp_path / "run.zip") as saved:
        assert not any(private[:100] in saved.read(name) for name in saved.namelist())
    (folder / "made").unlink()
    kernel.run(f"%train delete run\n%train load {tmp_path}/run.zip\n%train pull run")
    assert (folder / "made").read_bytes() == b"m" * 2 * MB


@pytest.mark.parametrize("seed", range(3))
def test_archive_has_what_was_packed_whatever_has_changed_since_the_last(seed, folder, tmp_path):
    rng, files = random.Random(seed), {}
    for turn in range(4):
        for _ in range(2 if turn else 300):
            name = f"{rng.randrange(300)}.bin"
            size = len(files[name]) if name in files else rng.choice([0, 1, 99_000] * 30 + [1 << 20, 5 << 20])
            (folder / name).write_bytes(data := rng.randbytes(size))
            os.utime(folder / name, ns=(0, 0))
            files[name] = data
        time.sleep(0.06)  # A file that has only just been written is not remembered.
        archive, chunks = tmp_path / f"{turn}.zip", tmp_path / str(turn)
        with packer_for(folder, chunks, Settled()) as packer:
            assert packing.write(archive, [packing.source(name, folder / name) for name in files], packer) == []
        read = Archive(archive, chunks)
        assert {name: member.read() for name, member in read.members.items()} == files
        assert len(packer.stored) < len(read.chunks) or not turn


def test_long_upload_shows_its_size_and_time_left_before_the_first_byte(monkeypatch):
    monkeypatch.setattr(console.Transfer, "_speed", 10e6)
    assert (
        console.Transfer().text("Sending", 0, 12 * 10**9).endswith("0 Bytes of 12.0 GB, 20 minutes left at 10.0 MB/s")
    )
