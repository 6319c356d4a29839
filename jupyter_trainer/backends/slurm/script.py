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
from .. import remote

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
step=(srun --export=ALL --ntasks-per-node=1 --cpus-per-task="${{SLURM_CPUS_PER_TASK:-1}}" "${{pyxis[@]}}")
worker=("${{inside[@]}}" {command})
{requeue}\
{time_limit}\
{others}\
"${{step[@]}}" --nodes=1 --ntasks=1 --relative=0 "${{worker[@]}}" "$args" &
lead=$!
while kill -0 $lead 2>/dev/null; do wait $lead; done
status=$(cat "$job/0/run/exit-code" 2>/dev/null)
[[ $status == 0 || $(scontrol show job "$SLURM_JOB_ID") != *PreemptTime=[0-9]* ]] || echo "jupyter-trainer: PREEMPTED"
{after}\
[[ $outcome == requeued ]] || outcome=${{status:-1}}
exit "${{status:-1}}"
"""
_OTHERS = """\
"${{step[@]}}" --nodes={count} --ntasks={count} --relative=1 "${{worker[@]}}" "${{args/'"node": 0'/'"node": 1'}}" &
"""
# Slurm requeues by itself after a lost node, and after a pre-emption that the job does not end in time for.
_REQUEUE = """\
requeue() {{ (( ${{SLURM_RESTART_COUNT:-0}} < {retries} )) && scontrol requeue "$SLURM_JOB_ID" && outcome=requeued; }}
on_term() {{
  is_told=1
  case $(scontrol show job "$SLURM_JOB_ID") in
    *Reason=TimeLimit*) [[ $outcome == requeued ]] || requeue ;;
    *Reason=BeginTime* | *JobState=REQUEUE* | *Restarts=$(( ${{SLURM_RESTART_COUNT:-0}} + 1 ))\\ *) outcome=requeued ;;
  esac
}}
trap on_term TERM
"""
# An administrator may change the limit, so it is asked for again now and then.
_TIME_LIMIT = """\
note_limit() {{
  left=$(squeue --all --noheader --jobs="$SLURM_JOB_ID" --format=%L) && [[ $left ]] &&
  mkdir -p "$job/0/run" && echo "$(date +%s) $left" >"$job/limit" && mv "$job/limit" "$job/0/run/{name}"
}}
pause=300; note_limit || pause=10
while sleep $pause; do pause=300; note_limit || pause=10; done &
"""
_NO_REQUEUE = "trap : TERM\n"
_AFTER_LOSS = "[[ $is_told || $status =~ ^(0|70|71)$ || ! -e $job/lead/status.json ]] || requeue\n"
_CONTAINER = """\
image={image}
runner=$(command -v apptainer || command -v singularity)
if [[ $runner ]]; then
  [[ -e $image || $image == *://* ]] || image=docker://$image
  inside=("$runner" --quiet exec{nv} --env PYTHONNOUSERSITE=1 {binds} "$image")
elif srun --help | grep -q container-image; then
  pyxis=(--container-image="${{image#docker://}}" --container-mounts={mounts} --container-workdir="$PWD")
else
  echo "{missing}" >&2; exit 1
fi
"""
NO_RUNNER = "--image needs Apptainer, Singularity or Pyxis, and none is on the path"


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
    is_array: bool = False
    is_session: bool = False


def directives(batch: Batch) -> list[str]:
    spec, extra = batch.spec, batch.spec.extra
    found = {
        "job-name": batch.name,
        "comment": f"jupyter-trainer:{batch.job_ids[0]}",
        "nodes": spec.size,
        "ntasks-per-node": 1,
        "cpus-per-task": cpus(spec),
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
    lines = [f"--{name}={shlex.quote(str(value))}" for name, value in found.items() if value]
    return [*lines, "--requeue" if spec.retries else "--no-requeue", *extra.get("sbatch", ())]


def cpus(spec: JobSpec) -> int:
    return math.ceil(spec.cpu or spec.processes_per_node)


def container(spec: JobSpec, binds: list[str]) -> str:
    """Write the script's lines for `--image`, which set the variable `inside` for Apptainer, or `pyxis`."""
    if not spec.image:
        return ""
    mounts = [f"{each.source}:{each.path}{':ro' if each.read_only else ''}" for each in remote.mounts(spec)]
    mounts = [*(f"{path}:{path}" for path in binds), *mounts]
    return _CONTAINER.format(
        image=shlex.quote(spec.image),
        nv=" --nv" if spec.gpus else "",
        binds=shlex.join(word for mount in mounts for word in ("--bind", mount)),
        mounts=shlex.quote(",".join(mounts)),
        missing=NO_RUNNER,
    )


def text(batch: Batch) -> str:
    spec, ids = batch.spec, batch.job_ids
    choice = f"ids=({' '.join(ids)})\nid=${{ids[$SLURM_ARRAY_TASK_ID]}}\n" if batch.is_array else f"id={ids[0]}\n"
    body = _BODY.format(
        base=shlex.quote(batch.base),
        begins=shlex.quote(BEGINS),
        changed=shlex.quote(f"{batch.base}/{CHANGED}"),
        setup=batch.setup,
        container=container(spec, batch.binds),
        args=shlex.quote(json.dumps(asdict(batch.args))),
        job=JOB,
        command=_with_home(batch.command),
        requeue=_REQUEUE.format(retries=spec.retries) if spec.retries else _NO_REQUEUE,
        time_limit=_TIME_LIMIT.format(name=time_limit.LIMIT) if batch.is_session else "",
        others=_OTHERS.format(count=spec.size - 1) if spec.size > 1 else "",
        after=_AFTER_LOSS if spec.retries else "",
    )
    return "#!/bin/bash -l\n" + "".join(f"#SBATCH {line}\n" for line in directives(batch)) + choice + body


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
