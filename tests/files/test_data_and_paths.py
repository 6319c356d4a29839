"""Data is not taken for a path, and what lies outside the project is left alone unless the job wrote it."""

import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.faults.test_lifecycle import AWAIT_GO
from tests.files.test_project_files import write
from tests.support.backends import BOXES
from tests.support.hosts import folder_on

slow, on_folders = pytest.mark.slow, pytest.mark.backends("folders")
TOKENS = [
    "a",
    "/",
    "//",
    "///",
    ".",
    "..",
    "../",
    "../..",
    "../x",
    "~/",
    "data",
    "./data",
    "data/",
    "/usr",
    "/*",
    "*.csv",
]
HOLDERS = {
    "a list": "tokens",
    "a tuple": "tuple(tokens)",
    "a set": "set(tokens)",
    "keys": "{token: n for n, token in enumerate(tokens)}",
    "values": "dict(enumerate(tokens))",
    "pairs": "[(token, 'x') for token in tokens]",
    "rows": "[{'text': token, 'source': 'web'} for token in tokens]",
    "objects": "[types.SimpleNamespace(text=token) for token in tokens]",
    "a counter": "collections.Counter(tokens)",
    "many words": "[f'word{n}' for n in range(5000)] + ['data', '../x', '*.csv']",
}


@pytest.fixture
def folder(home, tmp_path, monkeypatch):
    """The notebook's, with files that the tokens could be taken for."""
    write(tmp_path / "project", {"notebooks/data/a.bin": "", "notebooks/b.csv": "", "data/c.bin": "", "x": ""})
    monkeypatch.chdir(tmp_path / "project/notebooks")
    return Path.cwd()


def assert_names_nothing(kernel, code):
    cell = kernel.run(f"%%train --dry-run\n{code}")
    assert not cell.warnings
    assert not [text for text in ("a.bin", "b.csv", "c.bin", "../x", "project's folder") if text in cell.said()]


@on_folders
@pytest.mark.parametrize("holder", HOLDERS)
def test_tokens_in_a_value_name_no_file(kernel, holder):
    kernel.run(f"import collections, types; tokens = {TOKENS}; vocabulary = {HOLDERS[holder]}")
    assert_names_nothing(kernel, "len(vocabulary)")


@on_folders
@pytest.mark.parametrize(
    "code", [f"{TOKENS}", f"{dict.fromkeys(TOKENS, 0)}", "batch = {'data': 1}; batch['data']", "print({}['..'])"]
)
def test_tokens_and_keys_in_the_code_name_no_file(kernel, code):
    assert_names_nothing(kernel, code)


@on_folders
@pytest.mark.parametrize(
    "value",
    [
        "'data'",
        "['train', 'data', 'test']",
        "['--separator', ',', '--from', 'data', '--rate', '0.1']",
        "{'optimizer': 'adam', 'separator': '/', 'folder': 'data'}",
        "collections.OrderedDict(folder='data')",
        "[{'folder': 'data', 'token': token} for token in tokens]",
        "[*tokens, 'data/a.bin']",
        "[*tokens, pathlib.Path('data')]",
        "[tokens, types.SimpleNamespace(folder='data')]",
    ],
)
def test_name_among_other_texts_still_sends_its_files(kernel, value):
    kernel.run(f"import collections, pathlib, types; tokens = {TOKENS}; value = {value}")
    assert "a.bin" in kernel.run("%%train --dry-run\nlen(value)").said()


@slow
@pytest.mark.backends("folders", "docker", "kubernetes")
@pytest.mark.ci_on("folders")
def test_job_with_a_vocabulary_returns_its_checkpoint_and_nothing_else(kernel, folder, home):
    kernel.run(f"import os; vocabulary = {dict.fromkeys(TOKENS, 0)}; slashes = '//'")
    cell = kernel.run(
        "%%train --name words\nprint(len(vocabulary), len(slashes), os.popen('ls').read().split()); "
        "last, top = '//', '/usr'\n"
        "open('checkpoint.txt', 'w').write('weights');"
    )
    assert (cell.stdout, cell.said("note")) == (f"{len(TOKENS)} 2 []\n", "")
    (warning,) = cell.warnings.splitlines()
    assert "does not see b.csv, data, as the job has not been sent that" in warning
    assert (folder / "checkpoint.txt").read_text() == "weights"
    assert not (home / "jobs/words/outside").exists()


@on_folders
def test_token_that_is_spelt_as_the_projects_folder_stays_as_it_is(kernel, folder):
    kernel.run(f"import os; tokens = {[*TOKENS, str(folder)]}; path = {str(folder / 'b.csv')!r}")
    cell = kernel.run("%%train\nprint(tokens[-1], path == os.path.abspath('b.csv'))")
    assert cell.stdout == f"{folder} True\n"


@slow
@on_folders
def test_files_that_others_write_on_the_jobs_machine_are_not_taken(kernel, home):
    with tempfile.TemporaryDirectory(prefix="shared") as shared:
        write(Path(shared), {"read/old.txt": "", "token/old.txt": ""})
        kernel.run(f"import os, time; tokens = {[*TOKENS, f'{shared}/token']}")
        kernel.start(
            f"%%train --name reader\nlen(tokens), 'shared', os.listdir('{shared}/read'); print('in', flush=True)\n"
            + AWAIT_GO.format(f"{shared}/go")
        )
        kernel.until(lambda cell: cell.stdout)
        write(Path(shared), {"read/new.txt": "", "token/new.txt": "", "go": ""})
        cell = kernel.finish()
    assert (cell.error, cell.warnings) == (None, "")
    assert f"While the job ran, {shared}/read/new.txt changed on its machine" in cell.said("note")
    with zipfile.ZipFile(home / "jobs/reader/returned.zip") as archive:
        assert not [name for name in archive.namelist() if name.endswith("new.txt")]


@slow
@pytest.mark.backends("ssh")
def test_folder_that_a_job_makes_on_a_host_is_kept(kernel, home):
    with folder_on(BOXES[0]) as shared:
        cell = kernel.run(
            f"%%train --name maker\nimport os; os.makedirs(out := '{shared}/out/1')\n"
            "for n in range(2): open(os.path.join(out, str(n)), 'w').write('w')"
        )
    assert f"The job wrote {shared}/out/1/0, {shared}/out/1/1 outside the project's folder" in cell.warnings
    assert (home / f"jobs/maker/outside{shared}/out/1/1").read_text() == "w"


@slow
@pytest.mark.backends("docker")
def test_file_outside_the_project_that_a_warm_container_writes_again_is_kept(kernel, home):
    kernel.run("import os; out = '/models'")
    for text in ("one", "two"):
        kernel.run(
            f"%%train --keep-warm 1m --name {text}\nos.makedirs(run := os.path.join(out, str(1)), exist_ok=True)\n"
            f"open(os.path.join(run, 'w'), 'w').write('{text}'); del run"
        )
        assert (home / "jobs" / text / "outside/models/1/w").read_text() == text
