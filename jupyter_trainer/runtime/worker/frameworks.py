"""The environment that frameworks expect of a rank: torchrun's, and TensorFlow's `TF_CONFIG`."""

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
    return env | {key: str(value) for key, value in torchrun.items() if key not in plan.own_env}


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
