"""Sessions, away from the usual path: what lasts besides values, inspection, interrupts and advice."""

import pytest

from tests.sessions.test_sessions import IN, SMALL


@pytest.mark.slow
def test_tasks_last_and_what_stayed_can_be_inspected_but_not_mistaken(kernel):
    kernel.run(
        SMALL + "import asyncio; big = [0] * 900; go = asyncio.Event()\n"
        "task = asyncio.create_task(go.wait()); await asyncio.sleep(0)"
    )
    assert kernel.run(IN + "go.set(); await task").result == "True"
    assert "<list, 1.8 kB, kept in session s (local)>" in kernel.run("%whos").stdout
    assert "kept in session s" in kernel.ask("inspect", "big")["data"]["text/plain"]
    assert "task (Task)" in kernel.run("%train sessions").said()
    assert kernel.run(IN + "big + big").result.startswith("[0,")
    for use in ("len(_)", "_ == []", "_.copy()"):
        assert "Assign it to a name" in kernel.refusal(use)

    kernel.run("%%train --session s --background --name ahead\nimport time; time.sleep(100)")
    kernel.start("len(big)")
    kernel.until(lambda cell: "Waiting for job ahead" in cell.said())
    kernel.interrupt()
    cell = kernel.finish()
    assert (cell.error[0], "replies.py" in cell.traceback) == ("KeyboardInterrupt", False)
    assert "`%train stop ahead` stops it" in cell.said()
    kernel.run("%train stop ahead")

    kernel.refusal(IN + "import os; os.kill(os.getpid(), 9)")
    assert "After `%train end s`, run the cell" in kernel.refusal("len(big)")
    kernel.run("%train end s")
    assert ". Run the cell that made it again" in kernel.refusal("len(big)")


@pytest.mark.slow
def test_new_kernel_gets_the_small_variables_with_a_saved_value(kernel, new_kernel):
    kernel.run(SMALL + "log = [1]; big = [log] * 900")
    kernel.run("%train end s")
    cell = new_kernel().run("%train fetch big\nprint(big[0] is log)")
    assert (cell.stdout, "Fetched big (" in cell.said()) == ("True\n", True)


def test_other_ranks_load_a_copy_only_of_what_they_lack(kernel):
    kernel.run(
        "import os\nclass Part:\n"
        "    def __setstate__(self, state): os.environ['LOADED'] = 'yes'; vars(self).update(state)\nclass Whole: pass"
    )
    kernel.run(
        "%%train --session s --nproc 2\nrank = int(os.environ['RANK'])\n"
        "whole = Whole(); whole.part = Part(); whole.part.rank = rank; first = None if rank else [whole]"
    )
    kernel.run("whole.rate = 2; del os.environ['LOADED']")
    cell = kernel.run(IN + "print(whole.rate, whole.part.rank, os.getenv('LOADED'))")
    assert sorted(cell.stdout.splitlines()) == ["[rank 0] 2 0 None", "[rank 1] 2 1 None"]
    kernel.run("again = first")
    cell = kernel.run(IN + "print(again[0] is whole, whole.part.rank)")
    assert sorted(cell.stdout.splitlines()) == ["[rank 0] True 0", "[rank 1] True 1"]
    kernel.run("os.environ.pop('LOADED', None)")
