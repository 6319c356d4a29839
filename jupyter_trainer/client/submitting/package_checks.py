"""What `doctor` and `--dry-run` say of the packages that a remote job would install."""

import platform

from ... import console
from ...backends import Finding, backend_for
from ...backends.capabilities import ChecksPackages
from ...capture.environment import indexes, packages
from ...errors import TrainerError
from ...options.requirements import requirements_text
from ...options.spec import JobSpec
from ...runtime.folder.plan import Plan
from ...runtime.worker.packages.machines import Machine
from .submission import what_is_not_given


def run(spec: JobSpec) -> list[Finding]:
    """Check the packages that the options name, and those of the notebook's variables."""
    backend, shell = backend_for(spec), console.shell()
    plan = Plan("doctor", requirements=requirements_text(spec), remote={}, wants_gpu_builds=spec.gpus != 0)
    if shell and what_is_not_given(backend):
        packages.add_to(plan, packages.modules_in_use(shell.user_ns))
    if not (backend.is_remote and plan.requirements):
        return []
    indexes.describe_in(plan)
    try:
        findings = backend.check_packages(plan) if isinstance(backend, ChecksPackages) else []
    except TrainerError as error:
        return [Finding("its packages cannot be checked", str(error))]
    return findings or [on_a_usual_machine(plan, spec)]


def on_a_usual_machine(plan: Plan, spec: JobSpec) -> Finding:
    """Without asking the job's machine, which may have some of them already, or an index with more."""
    from ...capture.environment import preview

    machine = Machine(platform.python_version(), glibc=36, has_gpu=bool(spec.gpus and not spec.no_gpu_check))
    about = f"A bare Linux on x86-64 with Python 3.{machine.minor}{' and a GPU' * machine.has_gpu}"
    try:
        found = preview.of(plan, machine)
    except TrainerError as error:
        return Finding(f"{about} would need an index of its own, as the notebook cannot get its packages: {error}")
    return Finding(f"{about} would install {preview.text(found, 'from its own index, or else as below')}")
