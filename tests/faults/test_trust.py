"""What a job, or another user of the machine, cannot do."""

import socket
import stat
import zipfile

import pytest

from jupyter_trainer.client.registry import stored_jobs
from jupyter_trainer.runtime.folder.cache import Cache
from jupyter_trainer.runtime.protocol import checkpoints, event_files, transfer
from jupyter_trainer.runtime.protocol.wire import Channel


def test_returned_files_stay_in_the_working_folder(kernel, folder, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (folder / "link").symlink_to(outside)
    kernel.run("%%train\nanswer = 1")
    escapes = ["work/../outside/a", f"work/{outside}/b", "work/link/c", f"{outside}/d", "logs/../../../../outside/e"]
    with zipfile.ZipFile(stored_jobs()[0].folder.returned_files, "w") as archive:
        for name in (*escapes, "work/fine"):
            archive.writestr(name, "text")
    assert kernel.run("%train pull").warnings.count("would land outside the working folder") == len(escapes)
    assert ((folder / "fine").read_text(), list(outside.iterdir())) == ("text", [])


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{}/escaped"])
def test_no_transfer_takes_a_path_outside_its_folder(tmp_path, name):
    name, root = name.format(tmp_path), tmp_path / "job"
    root.mkdir()
    attempts = [
        ({"files": {name: [0]}}, lambda channel: transfer.receive(channel, root, Cache())),
        ({"files": {f"packs/{name}": [0]}}, lambda channel: transfer.receive(channel, root, Cache(root))),
        ({"files": {name: [0, 0]}, "links": {}, "busy": []}, lambda channel: checkpoints.receive(channel, root)),
    ]
    for offer, receive in attempts:
        ours, theirs = socket.socketpair()
        with Channel(ours) as channel, Channel(theirs) as job:
            job.send(offer)
            with pytest.raises(ConnectionError, match="offered a file"):
                receive(channel)
    event_files.write(root, {"name": f"{name}.tfevents", "offset": 0}, b"text")
    assert not list(tmp_path.glob("escaped*"))


@pytest.mark.backends("local", "docker")
def test_home_is_private_and_no_secret_is_in_it_or_in_an_export(new_kernel, home, folder):
    kernel, secret = new_kernel(TOKEN="hunter2" * 3), b"hunter2"
    kernel.run("data = bytes(1_000_000)")
    cell = kernel.run(
        "%%train --keep-warm 1m --secret-env TOKEN\nimport os; print(len(os.environ['TOKEN']), len(data))"
    )
    assert cell.stdout == "21 1000000\n"
    kernel.run("%%train --keep-warm 1m --secret-env TOKEN\nanswer = 42")
    for kind in ("script", "yaml", "kfp", "flyte"):
        kernel.run(f"%train export --format {kind} -o exported-{kind}")
    shown = kernel.run("%train get --json\n%train top job\n%train config").said()
    assert secret.decode() not in shown + cell.said()
    assert not [
        path for path in (*home.rglob("*"), *folder.iterdir()) if path.is_file() and secret in path.read_bytes()
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.iterdir() if path.is_dir()} == {0o700}
