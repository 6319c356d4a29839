"""Past a limit, the refusal names the variable or the file."""

import os

import pytest

HUGE = "import mmap, numpy as np; huge = np.frombuffer(mmap.mmap(-1, 201 * 10**9, mmap.MAP_PRIVATE, mmap.PROT_READ))"


def test_inputs_past_the_limit_start_nothing(kernel):
    kernel.run(f"{HUGE}; small = 1")
    assert "at most 200.0 GB, and these have more: huge (201.0 GB)" in kernel.refusal("%%train\nsmall, huge")
    assert not kernel.command("list")


def test_result_past_the_limit_costs_no_other(kernel):
    cell = kernel.run(f"%%train\n{HUGE}; small = 1")
    assert '"huge" did not come back: huge has more than the 200 GB' in cell.warnings
    assert kernel.value("[small, 'huge' in globals()]") == [1, False]


def test_too_many_files(new_kernel, folder):
    (folder / "images").mkdir()
    for number in range(1001):
        (folder / f"images/{number}.png").touch()
    kernel = new_kernel()
    kernel.run("from jupyter_trainer.runtime import limits; limits.FILES = 1000")
    assert "at most 1,000 files, and this one names more, most of it in images" in kernel.refusal(
        "%%train -b docker --include images\n1"
    )
    os.truncate(folder / "images/0.png", 201 * 10**9)
    assert "at most 200.0 GB of files" in kernel.refusal("%%train -b docker\nopen('images/0.png')")


@pytest.mark.slow
def test_display_past_the_frame_size_is_left_out(kernel):
    cell = kernel.run("%%train\ndisplay({'text/plain': 'a film', 'text/html': 'x' * 2**28}, raw=True); print('on')")
    assert "The display of a film is left out, as a message may hold at most 256 MiB" in cell.said("note")
    assert (cell.stdout, cell.displays) == ("on\n", [])
