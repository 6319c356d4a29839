"""Asks Kueue about a job's `--queue`. Most accounts may not ask, and then the job only waits."""

from contextlib import suppress

from ... import console
from ...errors import OptionError, did_you_mean
from . import poll
from .api import Api, ApiError
from .manifests import Manifest

_GROUP = "/apis/kueue.x-k8s.io"


def locate(api: Api, queue: str) -> str:
    """Refuse a queue that does not exist. Returns the path of Kueue's objects in the namespace, if it is installed."""
    if not (group := api.find(_GROUP)):
        console.warn("This cluster has no Kueue, so nothing may ever admit the job. If it stays queued, drop --queue.")
        return ""
    path = f"{_GROUP}/{group['preferredVersion']['version']}/namespaces/{api.target.namespace}"
    with suppress(ApiError):  # The account may not list them.
        known = [each["metadata"]["name"] for each in api.items(f"{path}/localqueues")]
        if queue not in known:
            advice = did_you_mean(queue, known) or f" Give --queue one of: {', '.join(known) or 'none exist yet'}."
            raise OptionError(f'There is no queue "{queue}" in the namespace "{api.target.namespace}".{advice}')
    return path


def why_held(api: Api, path: str, job: Manifest, job_id: str) -> str:
    """Read from the job's Workload why it is not admitted. Returns "" if that cannot be read."""
    with suppress(ApiError):  # The account may not list them.
        selector = f"kueue.x-k8s.io/job-uid={job['metadata']['uid']}"
        for workload in poll.of(api).labelled(f"{path}/workloads", selector, job_id):
            for condition in workload.get("status", {}).get("conditions", ()):
                if condition["type"] in ("QuotaReserved", "Admitted") and condition["status"] == "False":
                    return str(condition.get("message", "")).rstrip(".")
    return ""
