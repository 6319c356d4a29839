"""The environment that frameworks expect of a rank: torchrun's, srun's, and TensorFlow's `TF_CONFIG`."""

import json
import os

from ..folder.plan import Plan
from ..processes import RUNTIME_ROOT
from ..protocol.messages import Start
from .arguments import WorkerArgs


def environment(plan: Plan, args: WorkerArgs, local_rank: int, order: Start, python: str) -> dict[str, str]:
    """Return all environment variables of one rank."""
    rank, env = args.node * plan.nproc + local_rank, for_interpreter(plan, dict(os.environ), python, RUNTIME_ROOT)
    torchrun = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": args.node,
        "ROLE_RANK": rank,
        "ROLE_NAME": "default",
        "WORLD_SIZE": plan.world_size,
        "LOCAL_WORLD_SIZE": plan.nproc,
        "GROUP_WORLD_SIZE": plan.nodes,
        "ROLE_WORLD_SIZE": plan.world_size,
        "MASTER_ADDR": args.lead_host if plan.nodes > 1 else "127.0.0.1",
        "MASTER_PORT": order.master_port,
        "TORCHELASTIC_RESTART_COUNT": order.attempt,
        "TORCHELASTIC_MAX_RESTARTS": plan.retries,
        "TORCHELASTIC_RUN_ID": plan.name,
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    if plan.roles and plan.nodes > 1 and "TF_CONFIG" not in plan.own_env:
        env["TF_CONFIG"] = _tf_config(plan, args.node, order.addresses)
    if plan.is_solitary:
        del torchrun["LOCAL_RANK"]
    srun = _as_slurm_task(plan, args.node, local_rank, env) if plan.remote and "SLURM_PROCID" in env else {}
    return env | {key: str(value) for key, value in (torchrun | srun).items() if key not in plan.own_env}


def _as_slurm_task(plan: Plan, node: int, local_rank: int, env: dict[str, str]) -> dict[str, object]:
    """Describe the rank as if one `srun` had started all ranks, which is how `jax.distributed` finds the others.

    Slurm's own variables describe its worker, and the first worker is alone in its step.
    """
    found: dict[str, object] = {
        **dict.fromkeys(("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), plan.world_size),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), plan.nodes),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), f"{plan.nproc}(x{plan.nodes})"),
        "SLURM_NTASKS_PER_NODE": plan.nproc,
        "SLURM_PROCID": node * plan.nproc + local_rank,
        "SLURM_LOCALID": local_rank,
        "SLURM_NODEID": node,
        "SLURM_STEP_NODELIST": env.get("SLURM_JOB_NODELIST", ""),
        "SLURM_CPUS_PER_TASK": env.get("SLURM_CPUS_PER_TASK") or env.get("SLURM_CPUS_ON_NODE", 1),
    }
    # Under Slurm, JAX would take one GPU for each process, and leave the node's others idle.
    share = len(env.get("CUDA_VISIBLE_DEVICES", "").split(",")) // plan.nproc
    if share > 1 and "JAX_LOCAL_DEVICE_IDS" not in env:
        found["JAX_LOCAL_DEVICE_IDS"] = ",".join(str(local_rank * share + each) for each in range(share))
    return found


def for_interpreter(plan: Plan, env: dict[str, str], python: str, root: str) -> dict[str, str]:
    """Add the variables that all ranks share, which Python and libraries read as they start. May be repeated."""
    env = dict(env)
    if "PYTHONHASHSEED" not in plan.own_env:
        env["PYTHONHASHSEED"] = plan.hash_seed
    # With 1, torch ends a process whose collective has failed. A session's must live, and aborts its group by itself.
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0" if plan.session else "1")
    if not plan.remote:  # JAX would claim three quarters of a GPU that the kernel may use too.
        env.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if plan.nproc > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    if "MPLBACKEND" not in plan.own_env:
        env["MPLBACKEND"] = "agg"
    if plan.requirements or plan.command:
        env["PATH"] = _search_path(os.path.dirname(python), env.get("PATH", os.defpath))
    return env | {
        "PYTHONPATH": _search_path(env.get("PYTHONPATH", ""), root),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }


def _search_path(*paths: str) -> str:
    return os.pathsep.join(dict.fromkeys(entry for path in paths if path for entry in path.split(os.pathsep)))


def _tf_config(plan: Plan, node: int, addresses: list[str]) -> str:
    cluster: dict[str, list[str]] = {}
    for role, address in zip(plan.roles, addresses, strict=True):
        cluster.setdefault(role, []).append(address)
    role = plan.roles[node]
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": node - plan.roles.index(role)}})
