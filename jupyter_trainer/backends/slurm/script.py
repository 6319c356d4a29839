"""The batch script. Nothing here asks a host.

The first worker and the others are separate steps, as the script must outlast the first, which saves the results, and
no other. The script asks for its own requeue, as Slurm does not after a time limit. And after a failure it asks whether
it is being pre-empted: of a job that ends within its grace, Slurm says only that it has failed.
"""

import json
import math
import shlex
from dataclasses import asdict, dataclass

from ...options.spec import JobSpec
from ...runtime.hosts.slurm import CHANGED
from ...runtime.session import time_limit
from ...runtime.worker.arguments import WorkerArgs
from . import sbatch_options
from .images import container

JOB = "@JOB@"
"""Stands in a worker's arguments for the job's id, which in an array the script chooses."""
BEGINS = "jupyter-trainer: the allocation begins"
_SELECTORS = ("partition", "account", "qos", "constraint")

_BODY = """\
job={base}/jobs/$id
echo {begins}
rm -f "$job/ended" "$job/lead-port" "$job/0/run/exit-code"
echo "${{SLURM_RESTART_COUNT:-0}}" >"$job/requeues"
hostname >"$job/host"
touch {changed}
outcome=1
finish() {{ rm -f "$job/lead-port"; touch {changed}; echo "$outcome" >"$job/ended"; }}
trap finish EXIT
{setup}cd "$job"
{container}\
args={args}
args=${{args//{job}/$id}}
args=${{args//@LEAD@/$(hostname)}}
{cores}\
step=(srun --export=ALL --ntasks-per-node=1 "$cores" "${{pyxis[@]}}")
worker=("${{inside[@]}}" {command})
{requeue}\
{time_limit}\
{others}\
"${{step[@]}}" --nodes=1 --ntasks=1 --relative=0 "${{worker[@]}}" "$args" &
lead=$!
while kill -0 $lead 2>/dev/null; do wait $lead; done
status=$(cat "$job/0/run/exit-code" 2>/dev/null)
[[ $status == 0 || $(scontrol show job "$number") != *PreemptTime=[0-9]* ]] || echo "jupyter-trainer: PREEMPTED"
{after}\
[[ $outcome == requeued ]] || outcome=${{status:-1}}
exit "${{status:-1}}"
"""
_CORES_AS_ASKED = "cores=--cpus-per-task=${SLURM_CPUS_PER_TASK:-1}\n"
# A step with a number of cores gets no more, even if the job has the whole node. Some releases take it from these.
_ALL_CORES = "cores=--cpu-bind=none; unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK SRUN_CPUS_PER_TASK\n"
_ONE_JOB = "id={id}\nnumber=$SLURM_JOB_ID\n"
# The last task's SLURM_JOB_ID is that of the array, and to Slurm's commands it stands for all tasks.
_TASK_OF_ARRAY = """\
ids=({ids})
id=${{ids[$SLURM_ARRAY_TASK_ID]}}
number=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
"""
_OTHERS = """\
"${{step[@]}}" --nodes={count} --ntasks={count} --relative=1 "${{worker[@]}}" "${{args/'"node": 0'/'"node": 1'}}" &
"""
# Slurm requeues by itself after a lost node, and after a pre-emption that the job does not end in time for.
_REQUEUE = """\
requeue() {{ (( ${{SLURM_RESTART_COUNT:-0}} < {retries} )) && scontrol requeue "$number" && outcome=requeued; }}
on_term() {{
  is_told=1
  case $(scontrol show job "$number") in
    *Reason=TimeLimit*) [[ $outcome == requeued ]] || requeue ;;
    *Reason=BeginTime* | *JobState=REQUEUE* | *Restarts=$(( ${{SLURM_RESTART_COUNT:-0}} + 1 ))\\ *) outcome=requeued ;;
  esac
}}
trap on_term TERM
"""
# An administrator may change the limit, so it is asked for again now and then.
_TIME_LIMIT = """\
note_limit() {{
  left=$(squeue --all --noheader --jobs="$number" --format=%L) && [[ $left ]] &&
  mkdir -p "$job/0/run" && echo "$(date +%s) $left" >"$job/limit" && mv "$job/limit" "$job/0/run/{name}"
}}
pause=300; note_limit || pause=10
while sleep $pause; do pause=300; note_limit || pause=10; done &
"""
_NO_REQUEUE = "trap : TERM\n"
_AFTER_LOSS = "[[ $is_told || $status =~ ^(0|70|71)$ || ! -e $job/lead/status.json ]] || requeue\n"


@dataclass(frozen=True)
class Batch:
    spec: JobSpec
    name: str
    job_ids: list[str]
    base: str
    command: list[str]
    args: WorkerArgs
    """The arguments of node 0's worker, with `JOB` in their paths."""
    setup: str
    binds: list[str]
    cores: int
    is_array: bool = False
    is_session: bool = False


def directives(batch: Batch) -> list[str]:
    """List the options of `sbatch`, each as one argument."""
    spec, extra = batch.spec, batch.spec.extra
    own = sbatch_options.words(extra.get("sbatch", ()))
    found = {
        "job-name": batch.name,
        "comment": f"jupyter-trainer:{batch.job_ids[0]}",
        "nodes": spec.size,
        "ntasks-per-node": 1,
        # Slurm refuses the two together.
        "cpus-per-task": (spec.cpu or not any(word.startswith("--cpus-per-gpu") for word in own)) and batch.cores,
        "mem": spec.memory and f"{math.ceil(spec.memory / 2**20)}M",
        "gres": spec.gpus and ":".join(["gpu", *filter(None, [extra.get("gpu_type")]), str(spec.gpus)]),
        "time": spec.timeout and math.ceil(spec.timeout / 60),
        **{name: extra.get(name) for name in _SELECTORS},
        "array": batch.is_array and f"0-{len(batch.job_ids) - 1}{f'%{spec.max_parallel}' if spec.max_parallel else ''}",
        "chdir": "/",
        # Slurm's own words on why it has ended the job go here. In an array it is a link to each job's `log`.
        "output": f"{batch.base.replace('%', '%%')}/"
        + (f"logs/{batch.job_ids[0]}-%a" if batch.is_array else f"jobs/{batch.job_ids[0]}/log"),
        "open-mode": "append",
        "export": "ALL",
    }
    words = [f"--{name}={value}" for name, value in found.items() if value]
    return [*words, "--requeue" if spec.retries else "--no-requeue", *own]


def text(batch: Batch) -> str:
    spec, ids = batch.spec, batch.job_ids
    choice = _TASK_OF_ARRAY.format(ids=" ".join(ids)) if batch.is_array else _ONE_JOB.format(id=ids[0])
    body = _BODY.format(
        base=shlex.quote(batch.base),
        begins=shlex.quote(BEGINS),
        changed=shlex.quote(f"{batch.base}/{CHANGED}"),
        setup=batch.setup,
        container=container(spec, batch.binds),
        args=shlex.quote(json.dumps(asdict(batch.args))),
        job=JOB,
        cores=_CORES_AS_ASKED if spec.cpu else _ALL_CORES,
        command=_with_home(batch.command),
        requeue=_REQUEUE.format(retries=spec.retries) if spec.retries else _NO_REQUEUE,
        time_limit=_TIME_LIMIT.format(name=time_limit.LIMIT) if batch.is_session else "",
        others=_OTHERS.format(count=spec.size - 1) if spec.size > 1 else "",
        after=_AFTER_LOSS if spec.retries else "",
    )
    return "#!/bin/bash -l\n" + "".join(map(sbatch_options.line, directives(batch))) + choice + body


def _with_home(command: list[str]) -> str:
    """Quote a command for a shell, which is to expand only a `~/` at its start."""
    first, *rest = command
    return f"~/{shlex.join([first[2:], *rest])}" if first.startswith("~/") else shlex.join(command)


def installing(setup: str, spec: JobSpec, binds: list[str], command: list[str]) -> list[str]:
    """Wrap `command` to run on the login node as a worker would. With Pyxis it does nothing, as only a job can."""
    return [
        "bash",
        "-lc",
        f'{setup}{container(spec, binds)}[[ $pyxis ]] || exec "${{inside[@]}}" {_with_home(command)}',
    ]
