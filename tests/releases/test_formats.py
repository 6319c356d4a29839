"""Job folders that earlier releases have stored. Those under `formats/` are never changed or made again."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support import devices

FORMATS = Path(__file__).with_name("formats")


@pytest.fixture
def jobs(home):
    shutil.unpack_archive(FORMATS / "1.zip", home / "jobs")
    return home / "jobs"


def test_format_1_opens_whole(jobs, kernel, folder):
    record = json.loads((jobs / "remote/job.json").read_text())
    (jobs / "remote/job.json").write_text(json.dumps(record | {"folder": str(folder)}))
    listed = {each["name"]: (each["status"], each["backend"]) for each in kernel.command("list")}
    assert listed == {"trained": ("Complete", "local"), "failed": ("Failed", "local"), "remote": ("Complete", "docker")}

    cell = kernel.run("%train attach trained")
    assert cell.stdout == "epoch 1\n"
    assert kernel.value("[list(weights[:4]), history, layer.weight.item()]") == [[1, 2, 3, 0], ["start", "trained"], 7]
    if sys.version_info[:2] == (3, 11):  # The one that has compiled the dataclass's methods.
        assert kernel.value("[best.doubled(), best.mode.name, isinstance(best, Settings)]") == [0.5, "FAST", True]
    else:
        assert re.search(r'"best" cannot be loaded here: .* was compiled by Python 3\.11', cell.warnings)
    kernel.run("from jupyter_trainer import TrainerClient; job = TrainerClient().get_job('trained')")
    assert kernel.value("[job.metrics(), job.folder.spec.env]") == [[{"step": 1, "loss": 0.125}], {"MODE": "fast"}]

    cell = kernel.attempt("%train attach failed")
    assert (cell.stdout, cell.error) == ("before\n", ("Diverged", "at step 3"))
    kernel.run("%train pull remote")
    assert (kernel.value("score"), (folder / "model.txt").read_text()) == (0.75, "saved")
    assert (jobs / "remote/checkpoints/last").read_text() == "step 9"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "lazy"])
def test_format_1_with_tensors_of_a_device_opens_whole(home, new_kernel, device):
    """The job has trained a model on the lazy device, moved another there, and replaced a tensor's data by a view."""
    shutil.unpack_archive(FORMATS / "1-devices.zip", home / "jobs")
    kernel = new_kernel(**({"PYTHONPATH": str(devices.LAZY)} if device == "lazy" else {}))
    assert not kernel.run("%train pull on-device").warnings
    facts = "[model.weight.item(), model.weight.grad.item(), moved.weight.item(), str(wave.resolve_conj().tolist())]"
    assert kernel.value(facts) == [0.5, 1, 3, "[(1-1j)]"]
    assert kernel.value("[model.weight.device.type, moved.weight.device.type]") == [device] * 2
    assert kernel.value("optimizer.param_groups[0]['params'][0] is model.weight")
    cell = kernel.run(f"%%train --env PYTHONPATH={devices.LAZY}\nprint(model.weight.device, moved.weight.device)")
    assert cell.stdout == "lazy:0 lazy:0\n"


def test_format_1_with_bundles_of_plain_data_opens_whole(home, kernel):
    """The job has changed each of 1000 dicts, and made a list of tuples that hold them."""
    shutil.unpack_archive(FORMATS / "1-bundles.zip", home / "jobs")
    assert not kernel.run("%train pull bundled").warnings
    facts = "[rows[-1], picked[7][1], picked[7][0] is rows[7] is best is same]"
    assert kernel.value(facts) == [{"id": 1000}, "/a/path", True]


@pytest.mark.parametrize(("archive", "count"), [("1-pieces.zip", 2100), ("1-pieces-beside.zip", 9000)])
def test_format_1_with_bundles_in_pieces_opens_whole(home, kernel, archive, count):
    """The job has changed the last of that many lists, and made a dict of 1100 tuples."""
    shutil.unpack_archive(FORMATS / archive, home / "jobs")
    assert not kernel.run("%train pull pieces").warnings
    facts = "[len(rows), rows[-1], last is rows[-1], len(table), table[1099]]"
    assert kernel.value(facts) == [count, [count - 1, "tag", 0], True, 1100, [1099, ["tag"]]]


@pytest.mark.parametrize("use", ["%train fetch weights run", "%%train --session kept\nweights, run = weights, run"])
def test_format_1_saved_session_opens_whole(home, kernel, use):
    """The local session has kept an array and a dict that holds a view of it, and was then ended."""
    shutil.unpack_archive(FORMATS / "1-session.zip", home)
    (row,) = kernel.command("sessions")
    assert (row["status"], sorted(each["name"] for each in row["kept"])) == ("Saved", ["run", "weights"])
    assert not kernel.run(use).warnings
    kernel.run("weights[1] = -1")
    assert kernel.value("[weights[:3].tolist(), run['odd'][:2].tolist(), run['loss']]") == [[0, -1, 2], [-1, 3], 0.25]


def test_newer_format_is_named_and_left_as_it_is(jobs, kernel):
    (jobs / "trained/job.json").write_text('{"format": 2, "title": "with other fields"}')
    (jobs / "trained/status.json").write_text('{"status": "Hibernating"}')
    before = sorted((jobs / "trained").iterdir())
    for command in ("get", "logs", "pull", "delete"):
        assert "has format 2, from a newer jupyter-trainer" in kernel.refusal(f"%train {command} trained")
    listing = kernel.run("%train list")
    assert ("Upgrade" in listing.warnings, "remote" in listing.said("answer")) == (True, True)
    kernel.run("%train clean --all")
    assert sorted((jobs / "trained").iterdir()) == before
