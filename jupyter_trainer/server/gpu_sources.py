"""Where the sidebar looks for GPUs."""

from dataclasses import replace
from typing import Any

from .. import backends
from ..backends.capabilities import IsConfigured
from ..client import gpu_counts
from ..client.registry import stored_jobs
from ..options import config
from ..options.spec import JobSpec


def gpus() -> list[dict[str, Any]]:
    """Count GPUs on this machine, on the default cluster or host if there is one, and where the latest jobs went."""
    default, specs = config.resolve({}), [JobSpec()]
    for name, cluster in backends.each_with(IsConfigured, default):
        if default.backend == name or (cluster.is_configured() and not default.extra):
            specs.append(replace(default, backend=name))
        specs += [job.folder.spec for job in stored_jobs(name)[-1:]]
    counted = map(gpu_counts.shared, specs)
    # Two namespaces of one cluster have the same nodes, and the latest job's is the one to show.
    by_nodes = {str([(n["name"], n["address"]) for n in each["nodes"]] or each["place"]): each for each in counted}
    return list(by_nodes.values())
