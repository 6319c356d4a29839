"""`doctor`'s look at what a job would install on a host. Nothing is written there."""

import json
from dataclasses import replace
from pathlib import Path

from ...errors import TrainerError
from ...runtime.folder.plan import Plan, normal_name
from ...runtime.worker.packages import machines
from ..base import Finding
from .link import Link

_REPORT = """
import json
from importlib import metadata
pip = [sys.executable, "-m", "pip", "index", "versions", "--no-cache-dir", "--retries=0", "--timeout=5", sys.argv[1]]
print("\\n" + json.dumps({
    "machine": vars(with_gpus()),
    "present": {each.name: [each.version, *(each.requires or ())] for each in metadata.distributions() if each.name},
    "has_index": not subprocess.run(pip, capture_output=True).returncode,
}))
"""


def packages_on(link: Link, python: list[str], plan: Plan, guess: bool | None) -> Finding:
    """`python` runs the job's Python. `guess` is whether the job will have GPUs, if the host's own do not tell."""
    from ...capture.environment import packages, preview

    code, name = Path(machines.__file__).read_text() + _REPORT, min(packages.named_in(plan.requirements), default="pip")
    facts = json.loads(link.ask("run", command=[*python, "-B", "-c", code, name], env={}).splitlines()[-1])
    machine = machines.Machine(**facts["machine"])
    if guess is not None or not plan.wants_gpu_builds:
        machine = replace(machine, has_gpu=bool(guess), driver=0, capabilities=[])
    try:
        found = preview.of(plan, machine, {normal_name(name): each for name, each in facts["present"].items()})
    except TrainerError as error:
        if facts["has_index"]:
            return Finding(f"packages depend on the index of {link.host.title}, as the notebook cannot get them")
        return Finding(f"{link.host.title} has no index, and the notebook cannot get its packages", str(error))
    way = "from its own index, or else as below" if facts["has_index"] else "through the notebook, as it has no index"
    return Finding(f"{link.host.title} would install, once, {preview.text(found, way)}")
