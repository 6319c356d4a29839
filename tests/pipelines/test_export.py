"""Each export, run twice by the real tool, where this package cannot be imported."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import yaml

from tests.support.backends import KUBECONFIG, kubectl
from tests.support.kernel import eventually

NOTEBOOK = """
import functools, collections as c, xml.dom
from dataclasses import dataclass
from jupyter_trainer import this_job
import beside
scale, label, verbose, unused = 2.0, "a $(HOME) '\\"$$", False, 1
"""
HELPERS = """
@dataclass
class Base: offset: int = 1
class Model(Base):
    def predict(self, x): return x * scale + self.offset
def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments): return function(*arguments)
    return wrapper
@logged
def fit(model): return beside.twice(model.predict(half(20)))
half = lambda x: x / 2
model = Model(3); models = c.deque([model])
"""
CELL = '''
answer = fit(models[0]) + int(open("data.txt").read())
assert scale > 0, "scale must be positive"
text = f"""{label}
{models[0] is model} {verbose} {xml.dom.__name__}"""
this_job.report(loss=1 / scale); print("rank", this_job.rank, "of", this_job.world_size, answer)
open("made.txt", "w").write(text);
'''
TEXT = "a $(HOME) '\"$$\nTrue False xml.dom"


@pytest.fixture
def export(kernel, folder, tmp_path):
    (folder / "beside.py").write_text("def twice(x): return 2 * x")
    (folder / "data.txt").write_text("4")
    for cell in (NOTEBOOK, HELPERS, f"%%train -b local --name fit{CELL}"):
        kernel.run(cell)
    assert kernel.value("answer") == 50
    (elsewhere := tmp_path / "elsewhere").mkdir()

    def write(name, options):
        kernel.run(f"%train export fit -o {elsewhere / name} --param scale --param label,verbose {options}")
        return elsewhere / name

    return write


def python(*words, cwd, ok=True):
    env = os.environ | {"KUBECONFIG": KUBECONFIG or "", "FLYTE_SDK_RICH_TRACEBACKS": "0", "DO_NOT_TRACK": "1"}
    done = subprocess.run([sys.executable, *map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)
    assert (done.returncode == 0) == ok, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def test_script_has_its_helpers_as_source_and_its_parameters_as_flags(export):
    script = export("fit.py", "--format script")
    assert "@logged\ndef fit(model)" in script.read_text()
    assert "unused" not in script.read_text()
    where = script.parent
    assert python("-S", script, cwd=where) == "rank 0 of 1 50.0\n"
    assert json.loads((where / "outputs/results.json").read_text()) == {"answer": 50, "text": TEXT}
    lines = python("-S", script, "--scale=0.5", "--verbose", "true", "--label=b", "--nproc=2", cwd=where)
    assert (lines.count("20.0"), lines.count("rank")) == (2, 2)
    assert json.loads((where / "outputs/results.json").read_text())["text"] == "b\nTrue True xml.dom"
    assert json.loads((where / "outputs/metrics.json").read_text()) == [{"step": 0, "loss": 2}]
    assert "scale must be positive" in python("-S", script, "--scale=-1", cwd=where, ok=False)


def test_script_has_the_notebooks_values_and_keeps_its_names_apart(kernel, folder):
    kernel.run("from os import environ\nfrom random import random\nrate = 0.1\ndef get(rate=rate): return rate")
    kernel.run("class Config: epochs = 1\nConfig.epochs, rate, types, json = 20, 0.5, [1], {}; holder = {'k': types}")
    kernel.run(
        "%%train -e MODE=fast --timeout 1h\nimport os, sys, random as r; r.seed(1); types.append(2); json['a'] = 1\n"
        "seen = [get(), rate, Config.epochs, len(holder['k']), environ['MODE'], round(random(), 3)]\n"
        "seen.append('--rate' in sys.argv)\n"
        "os.chdir('/')"
    )
    kernel.run(f"os.chdir({str(folder)!r})\n%train export --param rate -o run.py")
    python("-S", "run.py", "--rate", "0.5", cwd=folder)
    results = json.loads((folder / "outputs/results.json").read_text())
    assert results["seen"] == kernel.value("seen") == [0.1, 0.5, 20, 2, "fast", 0.134, False]
    assert (results["types"], results["json"]) == ([1, 2], {"a": 1})


@pytest.mark.slow
def test_command_is_exported_with_its_arguments_as_inputs(cli, folder):
    cli("submit", "--timeout", "2", "echo one")
    cli("export", "-o", "run.py")
    assert python("-S", "run.py", "--arguments", '["$two; x"]', cwd=folder) == "one $two; x\n"
    assert "timeout of 2 s" in python("-S", "run.py", "--command", "exec sleep 3", cwd=folder, ok=False)


def test_what_cannot_be_exported_is_named(kernel, folder):
    kernel.run("import os; big, maker = os.urandom(400_000), (lambda n: lambda: n)(1)")
    kernel.run("%%train\nlen(big)")
    assert "The largest input is big" in kernel.refusal("%train export --format yaml -o out")
    assert "--param big is a bytes" in kernel.refusal("%train export --param big -o out")
    assert "Did you mean big?" in kernel.refusal("%train export --param bigg -o out")
    assert "one pod" in kernel.refusal("%train export --format flyte --nodes 2 -o out")
    kernel.run("%%train\nmaker()")
    assert '"maker" cannot be exported' in kernel.refusal("%train export -o out")
    kernel.run("%%train\n!true")
    assert "no `!` line" in kernel.refusal("%train export -o out")
    assert not (folder / "out").exists()


@pytest.mark.backends("kubernetes")
@pytest.mark.parametrize(("kind", "scale", "answer"), [("job", "2.0", "50.0"), ("pytorchjob", "1", "30.0")])
def test_manifests_are_run_by_kubectl(export, kind, scale, answer):
    path = export("fit.yaml", f"--format yaml --nodes 2 --kind {kind}")
    path.write_text(path.read_text().replace("--scale=2.0", f"--scale={scale}"))
    label = (
        "jupyter-trainer/id=" + next(yaml.safe_load_all(path.read_text()))["metadata"]["labels"]["jupyter-trainer/id"]
    )
    kubectl("apply", "-f", str(path))
    try:
        eventually(lambda: kubectl("get", "pods", "-l", label).count("Completed") == 2)
        assert sorted(kubectl("logs", "-l", label).splitlines()) == [f"rank {rank} of 2 {answer}" for rank in (0, 1)]
    finally:
        kubectl("delete", "-f", str(path), "--wait=false")


@pytest.mark.backends("kubernetes")
def test_text_that_looks_like_a_number_stays_text_for_kubectl(export):
    texts = ["1e-3", "085465", "12e345", "0o17", "0x1F", "1_000", "+.5e3", "-1E5", "y", "N", "off", "~", "2026-01-01"]
    notes = {f"note-{number}": text for number, text in enumerate(texts)}
    path = export("fit.yaml", "--format yaml " + " ".join(f"--annotation {key}={text}" for key, text in notes.items()))
    job = json.JSONDecoder().raw_decode(kubectl("create", "-f", str(path), "--dry-run=client", "--output", "json"))[0]
    assert job["spec"]["template"]["metadata"]["annotations"].items() >= notes.items()


KFP = """
import json, sys
from kfp import compiler, local
from component import fit_job
compiler.Compiler().compile(fit_job, "compiled.yaml")
local.init(local.SubprocessRunner(use_venv=False), pipeline_root="root")
outputs = fit_job(**json.loads(sys.argv[1])).outputs
made = open(outputs["files"].path + "/made.txt").read()
print(json.dumps([outputs["Output"], outputs["metrics"].metadata["loss"], made]))
"""


@pytest.mark.outside
@pytest.mark.skipif(not find_spec("kfp"), reason="kfp is not installed")
@pytest.mark.backends("kubernetes")
@pytest.mark.parametrize(("kind", "scale"), [("job", 2), ("tfjob", 0.5), ("trainjob", -1)])
def test_component_launches_the_job_and_cleans_up(export, kind, scale):
    options = "" if kind == "trainjob" else "--runtime-class nvidia"
    where = export("component.py", f"--format kfp --nodes 2 --kind {kind} {options}").parent
    assert "$" not in (where / "component.py").read_text()
    (where / "run.py").write_text(KFP)
    log = python("run.py", json.dumps({"scale": float(scale)}), cwd=where, ok=scale > 0)
    if scale > 0:
        assert f"rank 1 of 2 {20.0 * scale + 10}" in log
        assert json.loads(log[log.rindex("\n[{") :].splitlines()[1]) == [
            {"answer": 20 * scale + 10, "text": TEXT},
            1 / scale,
            TEXT,
        ]
    else:
        assert "scale must be positive" in log
    name = log.split("[fit-")[1][:6]
    eventually(lambda: f"fit-{name}" not in kubectl("get", f"{kind}s,secrets,services,pods"))


def test_option_of_a_backend_changes_no_export(export):
    assert export("one.py", "--partition gpu").read_text() == export("other.py", "").read_text()


FLYTE = """
import json, sys
sys.modules["kubernetes"] = None
from flytekit.tools.translator import get_serializable
from flytekit.configuration import Image, ImageConfig, SerializationSettings
from exported import fit_job
template = get_serializable({}, SerializationSettings(ImageConfig(Image("default", "any", "1"))), fit_job).template
template.to_flyte_idl()
pod = template.k8s_pod.pod_spec
runs = [fit_job(), fit_job(scale=0.5)]
print(json.dumps([pod, [run.results["answer"] for run in runs], open(runs[0].files.download() + "/made.txt").read()]))
"""


@pytest.mark.outside
@pytest.mark.skipif(not find_spec("flytekit"), reason="flytekit is not installed")
def test_flyte_task_has_its_resources_and_pod_template(export):
    options = "--format flyte --gpus 1 --gpu-resource amd.com/gpu --memory 1Gi --runtime-class nvidia"
    options += " --data shared:/mnt --image my/image:1"
    where = export("exported.py", options).parent
    (where / "run.py").write_text(FLYTE)
    pod, answers, text = json.loads(next(line for line in python("run.py", cwd=where).splitlines() if line[:2] == "[{"))
    (container,) = pod["containers"]
    assert (answers, text, pod["runtimeClassName"], container["image"]) == ([50, 20], TEXT, "nvidia", "my/image:1")
    assert container["resources"]["limits"] == {"amd.com/gpu": "1", "memory": "1Gi"}
    assert container["args"][-4:] == ["task-module", "exported", "task-name", "fit_job"]
    assert "/mnt" in [mount["mountPath"] for mount in container["volumeMounts"]]
