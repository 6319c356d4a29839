"""Files that stay where a job ran, and files that its other nodes write."""

import json
import os

import pytest

from tests.files.test_project_files import write
from tests.files.test_unsent_files import AT
from tests.support.backends import REMOTE, host_of, ssh

slow = pytest.mark.slow


@slow
@pytest.mark.backends("folders", *REMOTE)
@pytest.mark.ci_on("folders", "slurm")
def test_files_of_other_nodes_come_back_and_a_clash_is_named(kernel, folder, home):
    write(folder, {"old.txt": ""})
    cell = kernel.run(
        f"%%train --nodes 2 --name both\n{AT}import os\nfrom jupyter_trainer import this_job\n"
        "rank = os.environ['RANK']\n"
        "if rank == '1': at('OLD.TXT').unlink()\n"
        "at('SAME').write_bytes(bytes(2_000_000)); at('LOG').write_text(rank)\n"
        "at(f'PART{rank}').write_text(rank * 10**6)\n"
        "(this_job.checkpoint_dir / f'shard{rank}').write_text(rank);"
    )
    assert sorted(os.listdir(folder)) == ["log", "part0", "part1", "same"]
    assert [(folder / "part1").read_text(), (folder / "log").read_text()] == ["1" * 10**6, "0"]
    assert cell.warnings.count("Warning") == 1
    assert "Node 1 wrote log with other contents than an earlier node" in cell.warnings
    assert [(home / "jobs/both" / name).read_text() for name in ("nodes/1/log", "checkpoints/shard1")] == ["1", "1"]


@slow
@pytest.mark.backends("folders")
def test_what_one_node_of_a_session_writes_or_deletes_reaches_the_others(kernel, folder):
    write(folder, {"a": "old", "b": "old"})
    line, look = "%%train --session s --nodes 2\n", "print([(n, at(n).read_text()) for n in sorted(os.listdir())])"
    kernel.run(f"{AT}import os")
    kernel.run(line + look)
    kernel.run(line + "if os.environ['RANK'] == '1': at('A').write_text('new'); at('B').unlink()")
    assert sorted(kernel.run(line + look).stdout.splitlines()) == [f"[rank {rank}] [('a', 'new')]" for rank in "01"]


@pytest.fixture
def train(backend, folder):
    yield "%%train --storage training-data" if backend == "kubernetes" else "%%train"
    if backend != "kubernetes":
        ssh(host_of(backend), f"rm -rf .jupyter-trainer/left{folder}")


@pytest.mark.backends("ssh", "slurm", "kubernetes")
@pytest.mark.parametrize("session", ["", pytest.param("--session s", marks=pytest.mark.thorough)])
@pytest.mark.ci_on("ssh")
def test_left_files_stay_there_for_later_jobs_and_come_when_asked_for(kernel, folder, cli, train, session):
    write(folder, {"mine.pt": "older"})
    kernel.run(f"{AT}import os")
    cell = kernel.run(
        f"{train} {session} --leave *.pt --name first\nos.mkdir('run')\n"
        "for name in ('RUN/A.PT', 'RUN/B.PT', 'RUN/C.PT', 'RUN/D.PT', 'RUN/LOG', 'MINE.PT'): at(name).write_text(name)"
    )
    assert "With --leave, mine.pt, run/a.pt, run/b.pt and 2 more (39 Bytes) stays where the job ran" in cell.said()
    assert (os.listdir(folder / "run"), (folder / "mine.pt").read_text()) == (["log"], "older")
    assert {"path": "run/a.pt", "bytes": 8, "is_here": False} in json.loads(cli("files", "first", "--json"))

    kernel.run("%train pull first --file run/a.pt")
    assert (folder / "run/a.pt").read_text() == "RUN/A.PT"
    write(folder, {"run/a.pt": "edited here"})
    cell = kernel.run(
        f"{train} {session} --leave *.pt\nprint(at('RUN/A.PT').read_text(), at('MINE.PT').read_text(), flush=True)\n"
        "!cat run/b.pt\nat('RUN/B.PT').rename(at('RUN/E.PT')); at('RUN/C.PT').unlink();"
    )
    assert cell.stdout.split() == ["edited", "here", "MINE.PT", "RUN/B.PT"]
    assert "The job has mine.pt as --leave has kept it there, which is newer" in cell.said()

    cell = kernel.run(
        f"{train}\nprint(sorted(os.listdir('run')), at('RUN/E.PT').read_text())\n"
        "with at('RUN/D.PT').open('a') as file: file.write('!')\ndel file"
    )
    assert cell.stdout == "['a.pt', 'd.pt', 'e.pt', 'log'] RUN/B.PT\n"
    assert (sorted(os.listdir(folder / "run")), cell.warnings) == (["a.pt", "d.pt", "log"], "")
    assert (folder / "run/d.pt").read_text() == "RUN/D.PT!"


@pytest.mark.backends("folders", "kubernetes", on_hosts=False)
def test_leave_is_refused_where_nothing_outlasts_the_job(kernel, backend):
    advice = "Give --storage CLAIM" if backend == "kubernetes" else "Write to a --data mount"
    assert f"this job has none. {advice}" in kernel.refusal("%%train --leave *.pt\npass")


@pytest.mark.backends("ssh")
def test_newer_file_wins_over_a_left_one_in_a_folder_that_is_not_listed_ahead(kernel, folder):
    kernel.run(AT)
    kernel.run("%%train --leave *.pt\nat('RUN').mkdir(); at('RUN/A.PT').write_text('left');")
    write(folder, {"run/a.pt": "newer", **{f"run/{number}.log": "" for number in range(600)}})
    assert kernel.run("%%train\nprint(at('RUN/A.PT').read_text())").stdout == "newer\n"
