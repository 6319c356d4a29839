"""The magic's line, config files and their refusals."""

import codecs
import os
import random
import shlex
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from jupyter_trainer import OptionError
from jupyter_trainer.frontend.magics import cell_parser
from jupyter_trainer.options import config
from jupyter_trainer.options.line import Line
from jupyter_trainer.options.parser import describe, given_options
from jupyter_trainer.options.requirements import requirements_text
from jupyter_trainer.options.spec import OPTIONS, JobSpec

NOTEBOOK = {"n": 2, "note": "two words --nodes 9", "cfg": {"a b": 3}}
PARSER = cell_parser()
TOML = '# café\nnodes = 2\ntimeout = "1m"\n\n[env]\nA = "é"\n\n[profiles.big]\nnproc_per_node = 4\nenv = ["B=2"]\n'


def given(text):
    line = Line(text, NOTEBOOK)
    return given_options(PARSER.read(line.words, line.verbatim), line.expand, line.verbatim)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ('--env="NOTE=two words"', {"env": {"NOTE": "two words"}}),
        ("--nodes 2 # was 4, it's less", {"nodes": 2}),
        ("-e 'A=a # b' -e B=x#y -e C=", {"env": {"A": "a # b", "B": "x#y", "C": ""}}),
        ("--workers=$n --nproc {n * 2} --gpus {cfg['a b']}", {"nodes": 2, "nproc": 4, "gpus": 3}),
        ('-e A=$note -e "B=${n}x {cfg["a b"]}"', {"env": {"A": NOTEBOOK["note"], "B": "2x 3"}}),
        ("-e 'A=$n {n}' -e B=$$n{{n}}$", {"env": {"A": "$n {n}", "B": "$n{n}$"}}),
        (r'-r C:\deps\r.txt -e "A=say \"hi\""', {"requirements": r"C:\deps\r.txt", "env": {"A": 'say "hi"'}}),
        ("--sweep lr=[0.1, 1] --sweep=o=[{'a': '$n'}]", {"sweep": {"lr": "[0.1, 1]", "o": "[{'a': '$n'}]"}}),
        (
            "--timeout 2h30m --hold 90 --memory 4GB --shm 512Mi",
            {"timeout": 9000, "hold": 90, "memory": 4e9, "shm": 2**29},
        ),
        ("-b k8s --cpu 500m --in a,b --in c", {"backend": "kubernetes", "cpu": 0.5, "inputs": ("a", "b", "c")}),
        ("--packages 'a>=1,<2' --packages b[x]", {"packages": ("a>=1,<2", "b[x]")}),
        ("--background --no-background --no-return", {"background": False, "no_return": True}),
    ],
)
def test_line(line, options):
    assert given(line) == options


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--ndoes 2", "Unknown option --ndoes. Did you mean --nodes?"),
        ("-nodes 2", "Did you mean --nodes?"),
        ("--nodes", "--nodes/--workers: expected one argument"),
        ("--nodes 0", "--nodes '0' needs a whole number of at least 1."),
        ("--nproc many", 'or "gpu"'),
        ("--nproc gpu", "needs --gpus N"),
        ("--timeout soon", "such as 90, 30s, 10m or 2h30m"),
        ("--name My_Job", "such as my-job"),
        ("--name ../x", "such as x"),
        ("--env NOTE", "needs NAME=VALUE"),
        ("--env A=$missing", "name 'missing' is not defined"),
        ("--env 'A=b", "never closed"),
        ("--as 1x", "name of a Python variable"),
        ("--packages 'a b'", "repeat the option"),
        ("--packages=--index-url=x", "needs one requirement"),
        ("--out a --no-return", "Drop one"),
        ("model.fit()", 'Unexpected "model.fit()"'),
        ("-b locl", "Did you mean local?"),
        ("--profile gpu", 'There is no profile "gpu"'),
        ("--memory 4Gi --shm 1Gi", "The local backend does not support --memory, --shm"),
        ("--secret-env NOT_SET", "no such environment variable"),
        ("-r missing.txt", "missing.txt: No such file"),
        ("--include missing", "no such file or folder"),
        ("--working-dir missing", "is not a folder"),
    ],
)
def test_bad_line_starts_nothing(kernel, home, line, message):
    assert message in kernel.refusal(f"%%train {line}\nopen('ran', 'w')")
    assert not list(home.glob("jobs/*"))


AWKWARD = [*"ab9 \t'\"#$={}[],:.\\-é\ue000\ue001", "0", "--", "$n", "{n}", "\ue0000\ue001"]


def test_any_text_survives_quoting_and_filling_in():
    for seed in range(400):
        rng = random.Random(seed)
        text, count = "".join(rng.choices(AWKWARD, k=rng.randrange(10))), rng.randint(1, 99)
        spellings = [
            rng.choice(["-e ", "--env ", "--env="]) + rng.choice([shlex.quote(f"A={text}"), "A=$text", '"A={text}"']),
            rng.choice(["--nodes ", "--workers="]) + rng.choice([str(count), "$count", "{count + 0}"]),
            f"--timeout {rng.choice([f'{count}m', count * 60, f'{count - 1}m60s'])}",
        ]
        rng.shuffle(spellings)
        line = Line(rng.choice([" ", "  \t"]).join(spellings) + rng.choice(["", f" # {text}"]), locals())
        found = given_options(PARSER.read(line.words, line.verbatim), line.expand, line.verbatim)
        assert found == {"env": {"A": text}, "nodes": count, "timeout": count * 60}, seed


def test_any_line_gives_options_or_an_error_of_ours():
    flags, accepted = [flag for option in OPTIONS.values() for flag in option.flags], 0
    for seed in range(3000):
        rng = random.Random(seed)
        values = ["".join(rng.choices([*AWKWARD, "9" * 400, "G", "m"], k=rng.randrange(4))) for _ in range(2)]
        with suppress(OptionError):
            JobSpec(**given(" ".join(rng.choice(flags) + rng.choice(" =") + value for value in values)))
            accepted += 1
    assert 50 < accepted < 2500


def test_refusal_does_not_repeat_a_secret():
    with pytest.raises(OptionError) as refusal:
        given("--secret-env TOKEN=hunter2")
    assert "hunter2" not in str(refusal.value)


def test_placement_and_image_options_get_one_note(kernel):
    cell = kernel.run("%%train --image x:1 -n team --selector a=b\nprint(1)")
    assert (cell.said("note"), cell.stdout) == ("The local backend ignores --namespace, --image, --selector.", "1\n")


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode(),
        codecs.BOM_UTF8 + TOML.replace("\n", "\r\n").encode(),
        TOML.replace("\n", "\r\n").encode("utf-16"),
        TOML.replace("\n", "\r").encode(),
    ],
    ids=["plain", "notepad", "powershell", "carriage returns"],
)
def test_config_file_reads_the_same_however_it_is_saved(folder, data):
    (folder / config.FILE_NAME).write_bytes(data)
    chosen = config.resolve({"profile": "big"}).chosen()
    assert chosen == {"profile": "big", "nodes": 2, "nproc": 4, "timeout": 60, "env": {"A": "é", "B": "2"}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"nodes = ", "is not valid TOML: .*end of document"),
        (b"node = 2", 'unknown key "node". Did you mean nodes?'),
        (b"nodes = 2.5", "nodes = 2.5 needs a whole number"),
        (b"nodes = true", "nodes = True needs a whole number"),
        (b"nodes = 1\nworkers = 2", "a second time"),
        (b'background = "yes"', "needs true or false"),
        (b"[profiles.a]\nimage = []", r"\[profiles.a\]: image = \[\] needs some text"),
        (b"[profile.a]\nnodes = 2", r"write \[profiles.NAME\]"),
        (b"profiles = 1", "a table of its own"),
        (b"\n# caf\xe9", "line 2, is not UTF-8"),
    ],
)
def test_bad_config_file_is_named(folder, text, message):
    (folder / config.FILE_NAME).write_bytes(text)
    with pytest.raises(OptionError, match=f"jupyter_trainer.toml.*{message}"):
        config.resolve({})


def test_each_source_of_defaults_beats_the_one_before(kernel, folder):
    users = Path(os.environ["JUPYTER_CONFIG_DIR"])
    users.mkdir()
    (users / config.FILE_NAME).write_text('env = {A = "user", B = "user", C = "user", D = "user", E = "user"}')
    (folder / config.FILE_NAME).write_text(
        'env = {B = "folder", C = "folder"}\n[profiles.p]\nenv = {C = "profile", D = "profile"}'
    )
    assert "%train config" in kernel.run("%train config --profile p -e D=kernel -e E=kernel").said()
    cell = kernel.run("%%train -e E=line\nimport os; print(*map(os.environ.get, 'ABCDE'))")
    assert cell.stdout == "user folder profile kernel line\n"
    assert "Did you mean" in kernel.refusal("%train config --backend locl")
    assert kernel.command("config")["backend"] == "local"


def test_requirements_file_is_flattened(folder):
    (folder / "deps").mkdir()
    (folder / "deps/all.txt").write_bytes("six  # old\r\n-r base.txt\r\n".encode("utf-16"))
    (folder / "deps/base.txt").write_text("tqdm \\\n>=4\n")
    (folder / config.FILE_NAME).write_text('requirements = "deps/all.txt"\npackages = "rich"')
    assert requirements_text(config.resolve({})) == "six\ntqdm >=4\nrich\n"


@pytest.mark.parametrize(
    "text",
    [
        "# C:\\wheels\\\nsix\n",
        "six # why \\\ntqdm\nrich==1.\\\n2\n",
        "six \\\n# between\ntqdm \\",
        "-f ~/wheels\nsix\n",
        "--find-links=${WHEELS}\nsix\n",
        "-f ${WHEELS}/more\n-r ${OTHER}.txt\n",
        "-f beside\nsix\n",
    ],
)
def test_requirements_file_means_to_pip_what_it_did(text, folder, tmp_path, monkeypatch):
    from pip._internal.index.package_finder import SearchScope
    from pip._internal.req.req_file import parse_requirements

    def read_by_pip(path):
        links = SimpleNamespace(index_urls=[], find_links=[], search_scope=SimpleNamespace(no_index=False))
        links.set_allow_all_prereleases = links.set_prefer_binary = links.format_control = links.release_control = None
        names = [each.requirement for each in parse_requirements(str(path), None, links)]
        found = SearchScope.create(links.search_scope.find_links, [], False) if "-f" in text else links
        return names, [link.removeprefix("file://") for link in found.find_links]

    for name, value in {"HOME": str(tmp_path), "WHEELS": str(tmp_path / "wheels"), "OTHER": "other"}.items():
        monkeypatch.setenv(name, value)
    for each in (tmp_path / "wheels", folder / "deps/beside"):
        each.mkdir(parents=True)
    (folder / "deps/other.txt").write_text("tqdm")
    (folder / "deps/all.txt").write_text(text)
    (tmp_path / "flat.txt").write_text(requirements_text(config.resolve({"requirements": "deps/all.txt"})))
    assert read_by_pip(tmp_path / "flat.txt") == read_by_pip(folder / "deps/all.txt")


def test_number_that_would_lose_its_spelling_is_refused_as_text_and_kept_in_a_table(folder):
    (folder / config.FILE_NAME).write_text("sync_ref = 1.10")
    with pytest.raises(OptionError, match=r'Write it in quotes: "1\.10"'):
        config.resolve({})
    (folder / config.FILE_NAME).write_text("namespace = 1.5\ntimeout = 1.50\nenv = { RELEASE = 3.10, RATE = 1e-3 }")
    spec = config.resolve({})
    assert (spec.namespace, spec.timeout, spec.env) == ("1.5", 1.5, {"RELEASE": "3.10", "RATE": "1e-3"})


def test_help_and_completion_show_the_options(kernel):
    assert "--nproc" in kernel.ask("execute", "%%train?")["payload"][0]["data"]["text/plain"]
    assert "--secret-env K" in kernel.run("%%train --help\npass").said()
    assert {"--nodes", "--no-return"} <= set(kernel.ask("complete", "%%train --no")["matches"])
    assert "local" in kernel.ask("complete", "%%train -b ")["matches"]
    assert "attach" in kernel.ask("complete", "%train at")["matches"]
    assert "--follow" in kernel.ask("complete", "%train logs --f")["matches"]
    kernel.run("%%train --name mnist\npass")
    assert "mnist" in kernel.ask("complete", "%train logs mn")["matches"]


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.default])
def test_default_in_the_help_can_be_typed(name):
    option = OPTIONS[name]
    shown = describe(option).rpartition("(default ")[2].removesuffix(")")
    assert given(f"--{name.replace('_', '-')} {shown}") == {name: option.default}
