"""What hosts and clusters can do that the test bed's cannot: other Slurms, Pythons and file systems."""

import errno
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from jupyter_trainer import TrainerError
from jupyter_trainer.backends.hosts import pythons
from jupyter_trainer.backends.hosts.host import Host
from jupyter_trainer.backends.hosts.link import Link
from jupyter_trainer.backends.slurm import diagnosis, sbatch_options
from jupyter_trainer.jobs import home as job_home
from jupyter_trainer.options.spec import JobSpec
from jupyter_trainer.runtime.folder import disk
from jupyter_trainer.runtime.hosts import folders

OWN = sys.version_info.minor


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["--job-name=exp#3"], ["--job-name=exp#3"]),
        (["--job-name=exp\\#3"], ["--job-name=exp#3"]),
        (["--comment=Ada's and Bob's \"best\" run"], ["--comment=Ada's and Bob's \"best\" run"]),
        (['--comment="a -b"  -H'], ["--comment=a -b", "-H"]),
        (["--exclusive  --mem=0 -p gpu -c4"], ["--exclusive", "--mem=0", "-pgpu", "-c4"]),
        (["--time 10", "--nice -5", "--constraint="], ["--time=10", "--nice=-5", "--constraint="]),
        (["--time", "10"], ["--time=10"]),
    ],
)
def test_each_option_of_sbatch_is_one_argument(given, words):
    assert sbatch_options.words(given) == words


def test_text_that_is_no_option_of_sbatch_is_refused():
    with pytest.raises(TrainerError, match="'exclusive' is no option of sbatch"):
        sbatch_options.words(["--time=1", "exclusive"])


def facts(**others):
    row = {"state": "PENDING", "reason": "None", "limit": "1:00"}
    usual = {"id": "7", "host": "node1", "lead-port": "", "ended": "", "log": "", "trouble": "", "has_run": True}
    return usual | {"row": row, "is_row_current": True, "reader": {"lives": False}} | others


@pytest.mark.parametrize("cause", ["", "DUE to SIGNAL Terminated ", "DUE to SIGNAL Killed "])
def test_cancel_is_read_from_the_log_of_each_release(cause):
    log = f"error: *** JOB 7 ON node1 CANCELLED AT 2025-06-01T10:00:00 {cause}***"
    assert "was cancelled, by you" in diagnosis.observe(facts(row=None, log=log), JobSpec()).failure


def test_job_is_pending_again_only_after_a_requeue():
    def waiting(**others):
        return diagnosis.observe(facts(**others), JobSpec()).waiting

    assert waiting(is_row_current=False) == "Slurm's job 7 is starting"
    assert waiting(host="") == "Slurm's job 7 is pending"
    assert waiting() == waiting(ended="requeued", is_row_current=False) == "Slurm's job 7 is pending again"


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("usual", "others", "has_setup", "chosen"),
    [
        (OWN, [OWN, OWN + 1], False, "python3"),
        (9, [OWN, OWN + 1], False, f"python3.{OWN}"),
        (OWN + 1, [OWN], False, f"python3.{OWN}"),
        (9, [OWN + 2, OWN + 1], False, f"python3.{OWN + 1}"),
        (OWN + 1, [OWN + 2], False, "python3"),
        (9, [10], False, "python3.10"),
        (9, [], False, "python3"),
        (OWN + 1, [OWN], True, "python3"),
        (9, [OWN], True, f"python3.{OWN}"),
    ],
)
def test_python_nearest_to_the_notebooks_is_chosen(tmp_path, usual, others, has_setup, chosen):
    for name, minor in {"python3": usual, **{f"python3.{each}": each for each in others}}.items():
        program(tmp_path / name, f'[ "$1" = -E ] && echo {minor} || echo {name} "$1"')
    (tmp_path / "sh").symlink_to("/bin/sh")
    command = [*pythons.best(has_bash=False, has_setup=has_setup), "a  b"]
    assert subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True) == f"{chosen} a  b\n"


@pytest.mark.parametrize("stream", [1, 2])
def test_proxy_that_gives_only_terminals_is_named(tmp_path, monkeypatch, stream):
    program(tmp_path / "ssh", f'echo "Error: Your SSH client doesn\'t support PTY" >&{stream}')
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(TrainerError, match="SSH over exposed TCP") as raised:
        Link(Host("pod"), ["python3"])
    assert raised.value.is_permanent


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "BASE", tmp_path / "host" / folders.NAME)
    folders.BASE.parent.mkdir()
    return folders.BASE


def test_folder_without_locks_is_refused_before_anything_is_written(base, monkeypatch):
    def flock(file, how):
        file.close()
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", flock)
        with pytest.raises(TrainerError, match=r"has no file locks .* Give --host-dir"):
            folders.create("ab", "mark", "key", b"", [0], {})
    assert not list(base.parent.iterdir())


@pytest.fixture
def nfs(monkeypatch):
    """A file that is removed while it is open gets another name, as on NFS. The list has those names."""
    unlink, kept = os.unlink, []

    def is_open(path):
        return any(each.path == str(path) for each in psutil.Process().open_files())

    def unlink_or_rename(name, *, dir_fd=None):
        path = Path(os.path.realpath(f"/proc/self/fd/{dir_fd}") if dir_fd else "", name)
        if not is_open(path):
            return unlink(path)
        if path in kept:
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        return kept.append(path.rename(path.with_name(f".nfs{len(kept):024x}")))

    monkeypatch.setattr(os, "unlink", unlink_or_rename)
    return kept


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_folder_whose_lock_is_open_is_removed_without_an_error_on_nfs(nfs):
    folder, lock = job_home.create_locked("failed")
    (folder.path / "plan.json").touch()
    disk.remove_tree(folder.path)
    assert list(folder.path.iterdir()) == nfs != []
    lock.release()


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_name_of_a_discarded_job_is_free_at_once_on_nfs(nfs):
    folder, lock = job_home.create_locked("failed")
    job_home.discard(folder)
    lock.release()
    assert (len(nfs), job_home.create("failed").name) == (1, "failed")


def test_clean_keeps_left_links_and_drops_what_remains_of_removed_jobs(base, tmp_path):
    for name in ("jobs/ab/0", "left/project/empty", "runtimes/key"):
        (base / name).mkdir(parents=True)
    (base / "left/project/link").symlink_to(tmp_path)
    assert not folders.tidy(0)
    assert sorted(str(path.relative_to(base)) for path in [*base.iterdir(), *base.glob("left/project/*")]) == [
        "left",
        "left/project/link",
    ]
