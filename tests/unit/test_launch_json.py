"""Adding to VS Code's launch.json harms nothing that is there."""

import json5
import pytest

from jupyter_trainer import TrainerError
from jupyter_trainer.client.debugging import launch_json

OURS = {"name": launch_json.ENTRY, "connect": {"port": 1}}
THEIRS = """{
\t// "configurations": [ in a comment
\t"compounds": [{"name": "all", "configurations": ["mine"]}],
\t"version": "0.2.0",
\t"configurations": /* why */ [ // first
\t\t{"name": "mine // }", "args": ["ü", "\\"]"]}, /* after */
\t],
}
"""


def is_within(old, new):
    """Whether only characters were added."""
    rest = iter(new)
    return all(character in rest for character in old)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "before",
    [THEIRS, THEIRS.replace("\n", "\r\n"), "", "// only this", "{}", '{"version": "1"}', '{"configurations":[]}'],
)
def test_entry_is_added_once_and_all_else_stays(folder, before, encoding):
    path = folder / ".vscode/launch.json"
    path.parent.mkdir()
    path.write_bytes(before.encode(encoding))
    launch_json.add(folder, OURS)
    first = path.read_bytes().decode(encoding)
    launch_json.add(folder, OURS | {"connect": {"port": 2}})
    after = path.read_bytes().decode(encoding)
    assert after == first.replace('"port": 1', '"port": 2')
    assert is_within(before, after)
    assert "\r" not in before or after.count("\n") == after.count("\r\n")
    theirs = json5.loads(before).get("configurations", []) if "{" in before else []
    assert json5.loads(after)["configurations"] == [OURS | {"connect": {"port": 2}}, *theirs]


@pytest.mark.parametrize("before", [b'{"configurations": [', b"[]", b'{"configurations": 1}', b"\xff{}"])
def test_file_that_is_not_understood_is_left_alone(folder, before):
    (folder / ".vscode").mkdir()
    (folder / ".vscode/launch.json").write_bytes(before)
    with pytest.raises(TrainerError, match="is left as it is"):
        launch_json.add(folder, OURS)
    assert (folder / ".vscode/launch.json").read_bytes() == before


def test_workspace_is_the_nearest_project_below_the_home(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    for name in (".vscode", "project/.git", "project/notes", "loose"):
        (folder / name).mkdir(parents=True)
    assert launch_json.workspace(folder / "project/notes") == folder / "project"
    assert launch_json.workspace(folder / "loose") == folder / "loose"
