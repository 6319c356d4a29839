"""Logs: live, once, and bounded."""

import pytest

from jupyter_trainer.jobs.logs import Interleaver
from tests.support.kernel import eventually

WAIT = "while not __import__('os').path.exists('go'): __import__('time').sleep(0.02)"


def test_unflushed_output_appears_at_once_and_only_once(kernel, folder):
    kernel.start(f"%%train\nprint('first')\nprint('half', end='')\n{WAIT}\nprint(' done')")
    kernel.until(lambda cell: cell.stdout == "first\nhalf")
    (folder / "go").touch()
    assert kernel.finish().stdout == "first\nhalf done\n"


def test_progress_bar_updates_in_place(kernel, folder):
    kernel.start(f"%%train\nfrom tqdm import tqdm\nfor i in tqdm(range(3), mininterval=0):\n  if i == 2:\n    {WAIT}")
    assert "\n" not in kernel.until(lambda cell: "2/3" in cell.stderr).stderr
    (folder / "go").touch()
    assert kernel.finish().stderr.count("\n") == 1


@pytest.mark.backends
def test_output_of_compiled_code_and_odd_bytes_arrives(kernel):
    cell = kernel.run("%%train\nimport os\nos.write(1, b'raw \\xff\\n'); print('学' * 50_000);")
    assert cell.stdout == "raw \ufffd\n" + "学" * 50_000 + "\n"


@pytest.mark.backends("local", "kubernetes")
@pytest.mark.thorough
def test_flood_is_whole_in_the_log_and_bounded_in_the_cell(kernel, cli):
    cell = kernel.run(
        "%%train --name flood\nfor i in range(1_000_000): print(i)\nprint('x' * 50_000_000)\nprint('end')"
    )
    assert cell.stdout.startswith("0\n1\n2\n")
    assert cell.stdout.endswith("\nend\n")
    assert len(cell.stdout) < 250_000
    assert "lines are not shown. `%train logs flood -i all`" in cell.said("omitted")
    assert cli("logs", "flood").split("\n") == [*map(str, range(1_000_000)), "x" * 50_000_000, "end", ""]
    assert cli("logs", "-t", "1") == "end\n"


def test_head_and_tail_account_for_every_line(kernel):
    cell = kernel.run("%%train\nfor i in range(10_000): print(i)")
    assert cell.stdout.split() == [*map(str, range(2000)), *map(str, range(9800, 10_000))]
    assert "7,800 lines are not shown" in cell.said("omitted")
    cell = kernel.run("%%train\nfor i in range(2100): print(i)")
    assert (cell.stdout.split(), cell.said("omitted")) == ([*map(str, range(2100))], "")


def test_latest_lines_stay_live_past_the_head(kernel, folder):
    kernel.start(f"%%train\nfor i in range(5000): print(i)\n{WAIT}")
    kernel.until(lambda cell: cell.said("omitted").endswith("4998\n4999"))
    (folder / "go").touch()
    assert not kernel.finish().error


def test_ranks_never_share_a_line():
    merged = Interleaver()
    pieces = [(0, "a"), (0, "b\nc"), (1, "d\r\n\n"), (0, "\r1%"), (1, "\r2%"), (1, "\r3%\n")]
    text = "".join(merged.add(rank, piece, f"{rank}|") for rank, piece in pieces)
    assert text == "0|ab\n0|c\n1|d\r\n1|\n\r0|1%\r1|2%\r1|3%\n"


def test_flood_of_reports_is_whole_and_its_end_arrives_while_the_job_runs(kernel):
    kernel.run(
        "%%train --background --as job\nimport os, time; from jupyter_trainer import this_job\n"
        "for step in range(20_000): this_job.report(loss=step / 2)\n"
        "if not os.fork(): this_job.report(child=1); this_job.report(child=2); os._exit(0)\ntime.sleep(600)"
    )
    eventually(lambda: kernel.value("len(job.metrics())") >= 20_002)
    metrics = kernel.value("job.metrics()")
    assert [each for each in metrics if "loss" in each] == [{"step": n, "loss": n / 2} for n in range(20_000)]
    assert [each["child"] for each in metrics if "child" in each] == [1, 2]
