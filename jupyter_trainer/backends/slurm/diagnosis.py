"""Explains Slurm's states and messages, with the next step. A site may have no accounting, so `sacct` is not used."""

import re
from typing import Any

from ...options.spec import JobSpec
from ...runtime.hosts.slurm import ENDED
from ...runtime.worker.files.workdir import describe_out_of_memory
from .. import remote
from ..base import Observation
from .images import NO_RUNNER
from .script import BEGINS

_WAITS = {
    "None": "",
    "Priority": "other jobs are ahead of it",
    "Resources": "its nodes or GPUs are busy",
    "BeginTime": "it is held back for a moment",
    "JobArrayTaskLimit": "--max-parallel trials are running",
    "PartitionTimeLimit": "its time limit is above the partition's, so it may never start; lower --timeout",
    "PartitionNodeLimit": "the partition does not allow that many nodes, so it may never start; change --nodes",
    "PartitionConfig": "the partition has no such nodes, so it may never start; `top node` shows what there is",
    "PartitionDown": "the partition is down; choose another --partition",
    "ReqNodeNotAvail": "a node that it needs is down or reserved, as for maintenance; a shorter --timeout may fit",
    "BadConstraints": "no node fits, so it may never start; check --constraint",
    "InvalidAccount": "its account is not valid, so it will never start; check --account",
    "InvalidQOS": "its QOS is not valid, so it will never start; check --qos",
    "JobHeld": "it is held; `scontrol release` lets it go",
    "QOS": "a limit of its QOS holds it back; ask for less, wait, or choose another --qos",
    "Assoc": "a limit of your account holds it back; ask for less, wait, or choose another --account",
}
_IN_THE_LOG = {
    "TIMEOUT": r"DUE TO TIME LIMIT",
    "PREEMPTED": r"DUE TO PREEMPTION|\bPREEMPTED\b",
    "NODE_FAIL": r"DUE TO NODE FAILURE",
    "OUT_OF_MEMORY": r"oom[-_]kill",
    "CANCELLED": r"JOB \S+ ON \S+ CANCELLED AT \S+ (DUE to SIGNAL \w+ )?\*",
}


def observe(facts: dict[str, Any], spec: JobSpec) -> Observation:
    """Work out the job's state from the `facts` that `runtime.hosts.slurm.look` has gathered."""
    if not facts:
        return Observation(is_over=True, failure="The job's folder has been removed. Run it again.", is_permanent=True)
    if facts["reader"]["lives"]:
        return Observation(is_up=True)
    row = facts["row"] if facts["is_row_current"] else None
    state, ended = row["state"] if row else "", facts["ended"].strip()
    # Also once it is over, as a session may have reached its time limit before any look has told of that.
    closes_in_s = facts.get("closes_in_s")
    if ended.isdigit() or (facts["is_row_current"] and (not row or state in ENDED)):
        outcome = remote.outcome(int(ended)) if ended.isdigit() else None
        failure = _cause(facts, state, spec) or ("" if outcome else _without_a_word(facts, state, spec))
        return Observation(is_over=True, outcome=outcome, failure=failure, is_permanent=True, closes_in_s=closes_in_s)
    if facts["lead-port"] and not ended and state not in ("PENDING", "REQUEUED", "REQUEUE_HOLD"):
        seen = Observation(is_up=True, gpus=spec.total_gpus, is_permanent=True, closes_in_s=closes_in_s)
        seen.failure = "" if spec.retries and not facts["is_last_try"] else _cause(facts, state, spec)
        return seen
    is_queued = "start_timeout" not in spec.chosen() and (state == "PENDING" or not facts["host"] or bool(ended))
    return Observation(waiting=_waiting(facts, spec), is_queued=is_queued)


def _waiting(facts: dict[str, Any], spec: JobSpec) -> str:
    row, job = facts["row"] or {}, f"Slurm's job {facts['id']}"
    is_pending = row.get("state") == "PENDING"
    # The row may be from before the script began.
    if facts["host"] and not facts["ended"] and not (is_pending and facts["is_row_current"]):
        return f"{job} is starting"
    if not is_pending:
        return f"{job} is in the queue. {facts['trouble']}".rstrip(". ")
    meaning = next((text for word, text in _WAITS.items() if row["reason"].startswith(word)), "")
    earlier = _cause(facts, "", spec).partition(". ")[0] if facts["host"] else ""
    why = "" if row["reason"] == "None" else f" ({row['reason']}){': ' if meaning else ''}{meaning}"
    return f"{job} is pending{' again' if facts['host'] else ''}{why}" + (f". {earlier}" if earlier else "")


def _cause(facts: dict[str, Any], state: str, spec: JobSpec) -> str:
    """Why Slurm has ended the latest allocation, if it has. It soon forgets a job, but its words stay in the log."""
    log = facts["log"].rpartition(BEGINS)[2]
    if state not in _IN_THE_LOG:
        state = next((state for state, words in _IN_THE_LOG.items() if re.search(words, log)), "")
    limit = f" of {facts['row']['limit']}" if facts["row"] else ""
    again = "" if spec.retries else ", or add --retries to resume from a checkpoint"
    return {
        "TIMEOUT": f"It reached Slurm's time limit{limit}. Raise --timeout{again}.",
        "PREEMPTED": f"Slurm pre-empted it for another job. Choose another --partition or --qos{again}.",
        "NODE_FAIL": f"A node that it ran on has failed. Run the job again{again}.",
        "OUT_OF_MEMORY": describe_out_of_memory(remote.size_text(spec.memory)),
        "CANCELLED": f"Slurm's job {facts['id']} was cancelled, by you or by an administrator. Run the job again.",
    }.get(state, "")


def _without_a_word(facts: dict[str, Any], state: str, spec: JobSpec) -> str:
    log = "\n".join(line for line in facts["log"].rpartition(BEGINS)[2].splitlines() if not line.startswith("srun: "))
    if NO_RUNNER in log:
        return f"{NO_RUNNER}. Load one with --setup."
    if not facts["host"]:
        folder = "your --host-dir" if spec.extra.get("host_dir") else "your home folder"
        return (
            f"Slurm's job {facts['id']} has ended ({state or 'forgotten'}) before its script began. "
            f"Check that the nodes have {folder}, and run the job again."
        )
    if not facts["has_run"]:
        advice = "Check --python, --setup and --image."
        return f"The job could not start on {facts['host'].strip()}: {remote.last_words(log)}. {advice}"
    return f"Its worker on {facts['host'].strip()} was killed, or that node has failed. Run the job again."


def advice_on_refusal(said: str, spec: JobSpec, partitions: dict[str, dict[str, Any]]) -> str:
    """Give the next step after `sbatch` has refused a job. `partitions` has the `limit` and the `gpus` of each."""
    types = sorted({name for each in partitions.values() for name in each["gpus"]})
    limits = ", ".join(f"{name} {each['limit']}" for name, each in partitions.items())
    if "partition" in said.lower() and "account" not in said.lower() and "configuration" not in said:
        return f"Choose a --partition from: {', '.join(partitions)}."
    if "account" in said.lower():
        return "Give the --account that your site has given you, with a --partition that it may use."
    if "qos" in said.lower():
        return "Check --qos, and ask for no more than it allows."
    if "time limit" in said.lower():
        return f"Lower --timeout. The partitions allow: {limits}."
    if (wanted := spec.extra.get("gpu_type")) and wanted not in types:
        return f"There is no --gpu-type {wanted}. Choose from: {', '.join(filter(None, types)) or 'none'}."
    if "feature" in said.lower():
        return "Check --constraint."
    if re.search("configuration|gres|memory|node count|processors", said, re.IGNORECASE):
        return "No node has that much. Lower --gpus, --cpu, --memory or --nodes; `top node` shows what there is."
    return "Check --sbatch." if spec.extra.get("sbatch") else "--dry-run shows the batch script."
