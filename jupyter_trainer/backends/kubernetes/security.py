"""Finds out whether a namespace admits only pods of the `restricted` security level."""

from dataclasses import replace

from ... import console
from .api import Api, ApiError
from .manifests import Launch, Manifest

_USER = 1000
_VIOLATION = 'PodSecurity "restricted'


def adapted(api: Api, launch: Launch) -> Launch:
    """Add to the launch the security settings that the namespace demands of its pods."""
    if not _is_restricted(api, launch.image):
        return launch
    if api.find("/apis/security.openshift.io/v1"):
        return replace(launch, is_restricted=True)  # OpenShift assigns a user, and refuses any other.
    if not launch.spec.pod_patch:
        console.note(f"The namespace admits only restricted pods, so the job runs as user {_USER}.")
    return replace(launch, is_restricted=True, user=_USER)


def _is_restricted(api: Api, image: str) -> bool:
    """Tell by dry runs whether the namespace enforces the `restricted` level.

    A Job's dry run only warns, which a namespace may do without enforcing. Not every account may try a pod's.
    """
    metadata = {"generateName": "jupyter-trainer-"}
    pod: Manifest = {"restartPolicy": "Never", "containers": [{"name": "trial", "image": image}]}
    try:
        is_warned = _VIOLATION in api.dry_run("jobs", {"metadata": metadata, "spec": {"template": {"spec": pod}}})
        if not is_warned:
            return False
    except ApiError:  # An account may be limited to an operator's kinds.
        is_warned = False
    try:
        api.dry_run("pods", {"metadata": metadata, "spec": pod})
    except ApiError as error:
        # A quota is asked last, so the pod has passed the level.
        return _VIOLATION in error.detail or (is_warned and "quota" not in error.detail)
    return False
