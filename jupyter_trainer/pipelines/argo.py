"""Gives the GPU steps of a compiled Argo workflow a runtime class. The rest of its text stays as it is."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from ..backends.kubernetes.capacity import GPU_NAME
from ..errors import TrainerError

_PLACEHOLDER = re.compile(r"\{\{[^{}]*\}\}")
_PATCH, _FILLED = "podSpecPatch", "argo-parameter"


@dataclass
class Patched:
    text: str
    changed: list[str] = field(default_factory=list)
    """The names of the steps that were given the runtime class."""
    kept: dict[str, str] = field(default_factory=dict)
    """The GPU steps that had a runtime class, with that class."""


def with_runtime_class(text: str, runtime_class: str) -> Patched:
    """Patch a workflow's YAML. A `TrainerError` has a clause that is to follow the file's name."""
    try:
        expected, trees = list(yaml.safe_load_all(text)), list(yaml.compose_all(text))
    except yaml.YAMLError as error:
        raise TrainerError(f"is not valid YAML: {' '.join(str(error).split())}") from None
    if any(isinstance(each, dict) and "pipelineInfo" in each.get("pipelineSpec", each) for each in expected):
        raise TrainerError(
            "is a Kubeflow Pipelines v2 file, whose steps cannot have a runtime class. Have the step submit a job "
            "of its own, or ask an administrator about the server's COMPILED_PIPELINE_SPEC_PATCH."
        )
    workflows = [(each, tree) for each, tree in zip(expected, trees, strict=True) if _path_to_spec(each)]
    if not workflows:
        raise TrainerError("is no Argo workflow. Give the YAML that the Kubeflow Pipelines v1 compiler writes.")
    outcome, edits = Patched(text), []
    for spec, tree in workflows:
        for key in _path_to_spec(spec):
            spec, tree = spec[key], _child(tree, key)
        for step, node in zip(spec["templates"], _child(tree, "templates").value, strict=True):
            if _patch_step(step, spec.get(_PATCH, ""), runtime_class, outcome):
                edits.append(_edit(text, node, step[_PATCH]))
    for start, end, new in sorted(edits, reverse=True):
        outcome.text = outcome.text[:start] + new + outcome.text[end:]
    if list(yaml.safe_load_all(outcome.text)) != expected:
        raise TrainerError(
            "shares a GPU step's fields with others through YAML anchors. Write them out, and try again."
        )
    return outcome


def _path_to_spec(document: Any) -> list[str]:
    """List the keys that lead to a workflow's spec, which lies deeper in a CronWorkflow. Other documents have none."""
    spec = document.get("spec") if isinstance(document, dict) else None
    if not isinstance(spec, dict) or not str(document.get("apiVersion")).startswith("argoproj.io/"):
        return []
    path = ["spec", "workflowSpec"] if "workflowSpec" in spec else ["spec"]
    return path if isinstance(spec.get("workflowSpec", spec).get("templates"), list) else []


def _patch_step(step: dict[str, Any], for_all: str, runtime_class: str, outcome: Patched) -> bool:
    own, name = step.get(_PATCH) or "", str(step.get("name"))
    parts = [step[key] for key in ("container", "script", "containerSet") if key in step]
    patches = [_read(own), _read(for_all)]
    if not parts or not _asks_for_gpus([parts, step.get("sidecars"), step.get("initContainers"), patches]):
        return False
    if not isinstance(patches[0], dict):
        raise TrainerError(f"has a step, {name}, whose whole {_PATCH} is a parameter. Put the runtime class in that.")
    classes = [
        patch["runtimeClassName"] for patch in patches if isinstance(patch, dict) and "runtimeClassName" in patch
    ]
    if classes:
        outcome.kept[name] = classes[0]
        return False
    step[_PATCH] = _merged(own, bool(patches[0]), runtime_class)
    outcome.changed.append(name)
    return True


def _read(patch: str) -> Any:
    """Parse a pod patch with its placeholders filled, as it need not be valid until Argo has filled them."""
    try:
        return yaml.safe_load(_PLACEHOLDER.sub(_FILLED, patch)) or {}
    except yaml.YAMLError:
        raise TrainerError(f"has a {_PATCH} that is neither JSON nor YAML: {patch[:80]}") from None


def _asks_for_gpus(part: Any) -> bool:
    """Tell whether part of a step asks for GPUs. The compiler makes only a GPU's resource name a parameter."""
    if isinstance(part, list):
        return any(map(_asks_for_gpus, part))
    if not isinstance(part, dict):
        return False
    amounts = [item for key in ("limits", "requests") if isinstance(part.get(key), dict) for item in part[key].items()]
    is_asked = any((name == _FILLED or GPU_NAME.fullmatch(str(name))) and str(count) != "0" for name, count in amounts)
    return is_asked or any(map(_asks_for_gpus, part.values()))


def _merged(patch: str, has_fields: bool, runtime_class: str) -> str:
    entry = f'"runtimeClassName": {json.dumps(runtime_class)}'
    if not has_fields:
        return f"{{{entry}}}"
    if patch.lstrip().startswith("{"):
        return patch.replace("{", f"{{{entry}, ", 1)
    first_line = next(line for line in patch.splitlines() if line.strip() and not line.startswith(("#", "---")))
    indent = first_line[: len(first_line) - len(first_line.lstrip())]
    return f"{patch.rstrip()}\n{indent}runtimeClassName: {json.dumps(runtime_class)}\n"


def _child(node: Any, key: str) -> Any:
    return next((value for name, value in node.value if name.value == key), None)


def _edit(text: str, step: Any, patch: str) -> tuple[int, int, str]:
    """Give the span to replace and its new text, which set a step's patch. A JSON string is YAML too."""
    if old := _child(step, _PATCH):
        start = old.start_mark.index
        gap = "" if text[start - 1].isspace() else " "
        return start, start + len(text[start : old.end_mark.index].rstrip()), gap + json.dumps(patch)
    first = step.value[0][0].start_mark
    if step.flow_style:
        return first.index, first.index, f'"{_PATCH}": {json.dumps(patch)}, '
    newline = "\r\n" if "\r\n" in text else "\n"
    return first.index, first.index, f"{_PATCH}: {json.dumps(patch)}{newline}{' ' * first.column}"
