"""The formats of `export`. Each is the job's script, in the wrapping that some system runs."""

import json
import os
import textwrap
import zlib
from collections.abc import Callable
from dataclasses import replace
from pprint import pformat
from typing import Any

from ..backends import remote, yaml_text
from ..backends.kubernetes import manifests
from ..backends.kubernetes.kinds import KINDS
from ..backends.kubernetes.manifests import Launch, Manifest
from ..errors import OptionError
from ..options.spec import JobSpec
from .script import Script, encoded, flags_for, template

_FILE = "job.py"
_TYPES = {bool: "bool", int: "int", float: "float", str: "str", list: "list", dict: "dict"}


def as_script(script: Script, spec: JobSpec) -> str:
    script.check_size(20_000_000, "a script")
    if spec.ps or spec.chief:
        raise OptionError("A script is one instance, so it has no roles. Use --format yaml or kfp, with --kind tfjob.")
    return script.text


def _install_flags(script: Script) -> list[str]:
    return ["--install"] if script.requirements else []


def _launch(script: Script, spec: JobSpec, name: str, token: str, flags: list[str]) -> Launch:
    KINDS[spec.kind].review(spec)
    if spec.retries and KINDS[spec.kind].operator:
        raise OptionError(f"Without the notebook, a {KINDS[spec.kind].title} cannot use --retries. Use --kind job.")
    if spec.has_roles and spec.kind != "tfjob":
        raise OptionError("Without the notebook, only a TFJob can run parameter servers or a chief. Add --kind tfjob.")
    program = ("python3", f"{remote.BOOT}/{_FILE}", *_install_flags(script), *flags)
    spec = replace(
        spec,
        storage=None,
        working_dir=spec.working_dir if (spec.working_dir or "")[:1] == "/" else f"{remote.SCRATCH}/work",
    )
    launch = Launch(spec, name, token, remote.DEFAULT_IMAGE, spec.named_runtime_class, program=program)
    KINDS[spec.kind].review_launch(launch)
    return launch


def _objects(script: Script, launch: Launch) -> list[Manifest]:
    main, *others = KINDS[launch.spec.kind].objects(launch)
    if launch.spec.ps:
        main["spec"]["runPolicy"]["cleanPodPolicy"] = "Running"  # Those never end by themselves.
    secret = manifests.secret(launch, {})
    del secret["data"]
    return [main, secret | {"stringData": {_FILE: script.text}}, *others]


def as_yaml(script: Script, spec: JobSpec) -> str:
    # `kubectl apply` keeps a copy of each object in an annotation, which may have 256 KiB.
    script.check_size(240_000, "a manifest")
    name = script.name[:39].rstrip("-")
    objects = _objects(script, _launch(script, spec, name, os.urandom(3).hex(), flags_for(script.parameters)))
    head = f"# Job {script.name}, exported by jupyter-trainer. Its parameters are the flags in `command`.\n"
    return head + yaml_text.dump(objects)


def _signature(values: dict[str, Any]) -> str:
    """Write parameters with no dollar sign, which Pipelines and Kubernetes would fill in, even in a step's source."""
    lines = (f"    {name}: {_TYPES[type(value)]} = {value!r},\n" for name, value in values.items())
    return "".join(lines).replace("$", r"\x24")


def _flags_code(script: Script) -> str:
    """An expression for the script's flags, from the arguments of the function that it stands in."""
    pairs = ", ".join(f"{name!r}: {name}" for name in script.parameters)
    return f'[f"--{{_k}}={{_v if isinstance(_v, str) else _json.dumps(_v)}}" for _k, _v in {{{pairs}}}.items()]'


def _function_name(script: Script) -> str:
    return f"{script.name.replace('-', '_')}_job"


def as_kfp(script: Script, spec: JobSpec) -> str:
    kind, token = KINDS[spec.kind], os.urandom(3).hex()
    name = f"{script.name[:32].rstrip('-')}-{token}"
    launch = _launch(script, replace(spec, env={**spec.env, "JOB_HANDS_OVER": "1"}), name, token, [])
    plan = {"selector": kind.selector(name, token), "start_timeout_s": spec.start_timeout, "container": kind.container}
    plan |= {"size": spec.size, "first_pod": kind.first_pod_name(launch), "objects": _objects(script, launch)}
    packed = encoded(zlib.compress(f"{token} {json.dumps(plan)}".encode()))
    # The step's source is one argument of a command, and Linux allows that 128 KiB.
    script.check_size(100_000, "a component", len(packed))
    choices = {"namespace": spec.namespace or "", "image": spec.image or ""}
    choices |= {"runtime_class": ""} if spec.kind != "trainjob" else {}
    group = kind.api_version.partition("/")[0]
    return f'''"""Job {script.name} as a Kubeflow Pipelines component, exported by jupyter-trainer.

The step runs it as a {kind.title}. Its service account needs this Role in the job's namespace:

apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{name: {script.name}-launcher}}
rules:
  - {{apiGroups: [{group}], resources: [{kind.plural}], verbs: [create, get, delete]}}
  - {{apiGroups: [""], resources: [secrets, services], verbs: [create]}}
  - {{apiGroups: [""], resources: [pods], verbs: [list]}}
  - {{apiGroups: [""], resources: [pods/log], verbs: [get]}}
"""

from kfp import dsl


@dsl.component(base_image="{remote.DEFAULT_IMAGE}", packages_to_install=["kubernetes>=30.1,<31"])
def {_function_name(script)}(
    files: dsl.Output[dsl.Artifact],
    metrics: dsl.Output[dsl.Metrics],
{_signature(script.parameters | choices)}) -> dict:
    """Gives the job's plain results. `files` has all that it wrote, and `metrics` the last that it reported."""
    import json as _json

    # First, as a parameter may have the name of something below.
    _flags = {_flags_code(script)}

{textwrap.indent(template("step"), "    ")}
    # Its manifests, with what `--format script` writes in their Secret.
    _packed = {textwrap.indent(packed, "    ").strip()}
    _choices = {{{", ".join(f'"{key}": {key}' for key in choices)}}}
    _Step(_packed, _flags, _choices).run(files.path)
    _outputs = {{_file.stem: _json.loads(_file.read_text()) for _file in Path(files.path).glob("outputs/*.json")}}
    for _report in _outputs.get("metrics", ()):
        for _name, _value in _report.items():
            if isinstance(_value, (int, float)) and _value - _value == 0:
                metrics.log_metric(_name, _value)
    return _outputs.get("results", {{}})
'''


def as_flyte(script: Script, spec: JobSpec) -> str:
    script.check_size(20_000_000, "a task")
    if spec.size > 1:
        raise OptionError("A Flyte task is one pod. Add --nodes 1, or use --format kfp or yaml.")
    whole = manifests.pod(_launch(script, replace(spec, kind="job"), script.name, "", []), spec.groups[0], "")
    pod, container = whole["spec"], manifests.container_of(whole)
    # Flyte brings the code and a working folder itself.
    mounts = [each for each in container["volumeMounts"] if each["name"] not in ("trainer-boot", "trainer-run")]
    env = [each for each in container.get("env", ()) if "valueFrom" in each]
    own = {key: value for key, value in container.items() if key in ("resources", "imagePullPolicy", "securityContext")}
    pod |= {
        "containers": [{"name": "primary", **own, "volumeMounts": mounts, "env": env}],
        "volumes": [each for each in pod["volumes"] if each["name"] in {mount["name"] for mount in mounts}],
    }
    metadata = {"labels": dict(spec.label), "annotations": whole["metadata"]["annotations"]}
    return f'''"""Job {script.name} as a Flyte task, exported by jupyter-trainer. Its image must have flytekit."""

import base64 as _base64
import json as _json
import subprocess as _subprocess
import sys as _sys
import tempfile as _tempfile
from pathlib import Path as _Path
from typing import NamedTuple

from flytekit import PythonFunctionTask
from flytekit.models.task import K8sObjectMetadata, K8sPod
from flytekit.types.directory import FlyteDirectory

Outputs = NamedTuple("Outputs", [("results", dict), ("files", FlyteDirectory)])
IMAGE = {spec.groups[0].image!r}
METADATA = {pformat(metadata, width=110)}
POD = {pformat(pod, width=110)}


class PodTask(PythonFunctionTask):
    """Runs in POD. Flyte's own PodTemplate would need the kubernetes package, in the image too."""

    def __init__(self, function):
        super().__init__(None, function, container_image=IMAGE)

    def get_container(self, settings):
        return None

    def get_config(self, settings):
        return {{"primary_container_name": "primary"}}

    def get_k8s_pod(self, settings):
        usual, (own,) = super().get_container(settings), POD["containers"]
        env = [{{"name": name, "value": value}} for name, value in usual.env.items()] + own["env"]
        container = {{**own, "image": usual.image, "command": usual.command, "args": usual.args, "env": env}}
        return K8sPod(K8sObjectMetadata(**METADATA), {{**POD, "containers": [container]}})


@PodTask
def {_function_name(script)}(
{_signature(script.parameters)}) -> Outputs:
    """Gives the job's plain results, and all that it wrote."""
    _script, _folder = _Path(_tempfile.mkdtemp(), "{_FILE}"), _Path(_tempfile.mkdtemp())
    _script.write_bytes(_base64.b64decode(SCRIPT))
    _flags = {_install_flags(script)!r} + {_flags_code(script)}
    _subprocess.run([_sys.executable, _script, *_flags], cwd=_folder, check=True)
    _results = _folder / "outputs/results.json"
    return Outputs(_json.loads(_results.read_text()) if _results.exists() else {{}}, FlyteDirectory(str(_folder)))


# What `--format script` writes.
SCRIPT = {encoded(script.text.encode())}
'''


FORMATS: dict[str, Callable[[Script, JobSpec], str]] = {
    "script": as_script,
    "yaml": as_yaml,
    "kfp": as_kfp,
    "flyte": as_flyte,
}
