"""Where the sidebar looks for GPUs, and for the jobs of other machines."""

from dataclasses import replace
from typing import Any

from ..backends.kubernetes import api
from ..client import availability
from ..client.registry import stored_jobs
from ..options import config
from ..options.spec import JobSpec


def gpus() -> list[dict[str, Any]]:
    """On this machine, on the default cluster if there is one, and where the latest cluster job went."""
    default = config.resolve({})
    specs = [JobSpec()]
    if default.backend == "kubernetes" or default.kubeconfig or api.default_kubeconfig() or api.in_cluster():
        specs.append(replace(default, backend="kubernetes"))
    specs += [job.folder.spec for job in stored_jobs("kubernetes")[-1:]]
    counted = [availability.shared(spec) for spec in specs]
    return [facts for i, facts in enumerate(counted) if facts not in counted[:i]]
