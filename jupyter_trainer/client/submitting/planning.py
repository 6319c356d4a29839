"""Turns a job's options into the fields of its plan. What its cell or command adds is in `submission.py`."""

from dataclasses import asdict
from typing import Any

from ...backends import Backend, remote
from ...runtime.folder.plan import Remote
from ...workers import choice


def fields_for(backend: Backend) -> dict[str, Any]:
    """Give the fields of `Plan` that follow from the backend and its options alone."""
    spec, layout = backend.spec, backend.layout
    return {
        "nodes": spec.size,
        "roles": [spec.group_of(node).role for node in range(spec.size) if spec.has_roles],
        "nproc": spec.processes_per_node,
        "timeout_s": None if spec.retries and layout.has_time_limit and backend.has_storage else spec.timeout,
        "start_timeout_s": spec.start_timeout,
        "is_queued": bool(spec.queue) and layout.has_queue,
        "logdir": spec.logdir,
        "debug": spec.debug,
        "debug_on_error": spec.debug_on_error,
        "debug_rank": spec.debug_rank,
        "debug_timeout_s": spec.debug_timeout,
        "has_gpus": bool(spec.gpus) if backend.is_remote else spec.gpus != 0,
        "disk_wait_s": 0 if backend.is_remote else backend.hold_s,
        "retries": spec.retries,
        "secret_env": list(spec.secret_env),
        "keep_warm_s": 0 if spec.session else choice.keep_warm_s(backend),
        "store_bytes": spec.store_size,
        "own_env": [*spec.env, *spec.secret_env, *layout.own_variables],
        "remote": remote_for(backend),
    }


def remote_for(backend: Backend) -> dict[str, Any] | None:
    """Give the fields of `Remote`, unless the workers work in the notebook's own folders."""
    if not backend.is_remote:
        return None
    spec, layout = backend.spec, backend.layout
    checks_gpus = not (spec.no_gpu_check or layout.picks_free_gpus) and spec.gpu_resource.startswith("nvidia.com/")
    users_own = [spec.working_dir] if spec.working_dir and layout.is_on_users_disk else []
    fields = Remote(
        hold_s=0 if backend.has_storage else backend.hold_s,
        needs_gpu=checks_gpus and bool(spec.gpus),
        gpu_advice=layout.gpu_advice,
        disposable_mounts=list(layout.disposable_mounts),
        memory=remote.size_text(spec.memory),
        may_move=not (spec.working_dir or layout.has_project),
        exclude=list(spec.exclude),
        mounts=[*(mount.path for mount in remote.mounts(spec)), *users_own],
        has_project=layout.has_project,
    )
    return asdict(fields)
