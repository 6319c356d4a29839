"""`patch-pipeline`."""

import json

import pytest
import yaml

from jupyter_trainer import TrainerError
from jupyter_trainer.frontend import commands

WORKFLOW = """\
apiVersion: argoproj.io/v1alpha1  # compiled
kind: Workflow
spec:
  templates:
  - name: main
    dag: {tasks: [{name: train, template: train}]}
  - name: prepare
    container:
      args: ['nvidia.com/gpu: 1', é]
      resources: {limits: {nvidia.com/gpu: '0', cpu: 1}}
  - name: train
    container:
      resources:
        limits: {nvidia.com/gpu: 1}
  - {name: sliced, script: {resources: {limits: {nvidia.com/mig-1g.5gb: 1}}}}
  - name: sized
    container: {image: a}
    podSpecPatch: '{"containers": [{"name": "main", "resources": {"limits":
      {"{{inputs.parameters.vendor}}": {{inputs.parameters.count}}}}}]}'
  - name: placed
    podSpecPatch: |
      nodeSelector: {pool: a}
    container: {resources: {limits: {amd.com/gpu: 2}}}
  - name: settled
    container: {resources: {limits: {nvidia.com/gpu: 1}}}
    podSpecPatch: '{"runtimeClassName": "other"}'
"""


def patch(folder, data, *options):
    (folder / "in.yaml").write_bytes(data)
    commands.run(["patch-pipeline", "in.yaml", "-o", "out.yaml", *options])
    return (folder / "out.yaml").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [WORKFLOW, WORKFLOW.replace("\n", "\r\n"), json.dumps(yaml.safe_load(WORKFLOW))])
def test_only_the_gpu_steps_change_and_only_once(folder, capsys, text, encoding):
    after = patch(folder, text.encode(encoding), "--runtime-class", "gpu")
    assert "settled keeps its runtime class other." in capsys.readouterr().out
    expected = yaml.safe_load(text)
    steps = {step["name"]: step for step in expected["spec"]["templates"]}
    steps["train"]["podSpecPatch"] = steps["sliced"]["podSpecPatch"] = '{"runtimeClassName": "gpu"}'
    steps["sized"]["podSpecPatch"] = '{"runtimeClassName": "gpu", ' + steps["sized"]["podSpecPatch"][1:]
    steps["placed"]["podSpecPatch"] += 'runtimeClassName: "gpu"\n'
    assert yaml.safe_load(after) == expected
    assert after.decode(encoding).startswith(text[: text.index("prepare") + 60])
    assert patch(folder, after) == after


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"pipelineInfo: {name: a}\n---\nplatforms: {}", "Pipelines v2 file"),
        (b"kind: Pod", "no Argo workflow"),
        (b"a: [", "not valid YAML"),
        (b"\x1f\x8b\x08", "unpack it"),
        (WORKFLOW.replace("""'{"runtimeClassName": "other"}'""", "'{{inputs.parameters.all}}'").encode(), "settled"),
    ],
)
def test_other_files_are_explained_and_nothing_is_written(folder, data, message):
    with pytest.raises(TrainerError, match=message):
        patch(folder, data)
    assert not (folder / "out.yaml").exists()
