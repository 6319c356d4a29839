"""Slurm's commands on a login node. All of a user's helpers share one `squeue`, through a file.

A batch job's own files say when it has begun and ended. So `squeue` can be rare, and a job that Slurm has forgotten
still has its outcome. The login node dials the first node, as a stream through `srun` moves only a few MB a second.
"""

import getpass
import json
import os
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...errors import PermanentError, TrainerError
from ..folder.layout import write_atomically
from ..session.time_limit import CLOSING
from ..system import hold_lock
from . import folders, workers

CHANGED = "queue.changed"
"""In our folder. A job touches it when it begins or ends, as does whoever submits or cancels one."""
ENDED = {
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
}
"""Any other state counts as alive. A job passes through COMPLETING also when it is requeued."""
_FRESH_S, _OLDEST_S = 2, 60
_BACK_OFF = 0.5
"""An answer may be as old as this share of the time since the last change."""
_UNSURE = re.compile(r"timed out|Unable to contact|Connection refused|temporarily", re.IGNORECASE)
_BASICS = (
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "PATH",
    "LANG",
    "LC_ALL",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "KRB5CCNAME",
)
_NEVER_INHERITED = ("SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_WAIT")
"""These would run a job several times, keep Slurm's words from its log, or have `sbatch` wait for its end."""
_LEAVING_S = 60
_CLUSTERS = re.compile(r"^#SBATCH.*\s(?:--clusters?[=\s]|-M)\s*([\w.,-]+)", re.MULTILINE)


def run(command: list[str], env: dict[str, str] | None = None) -> str:
    """Run one of Slurm's commands with none of this process's other variables, as `sbatch` would pass them all on."""
    basics = {name: value for name, value in os.environ.items() if name in _BASICS or name.startswith("SBATCH_")}
    if not (program := shutil.which(command[0]) or _in_login_shell(command[0])):
        raise PermanentError(f"There is no {command[0]}. Give --host with the cluster's login node.")
    try:
        done = subprocess.run(
            [program, *command[1:]],
            env={name: value for name, value in (basics | (env or {})).items() if name not in _NEVER_INHERITED},
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
        )
    except subprocess.TimeoutExpired:
        raise TrainerError(f"{command[0]} has timed out.") from None
    if done.returncode:
        lines = (done.stderr or done.stdout).splitlines()
        said = " ".join(line.removeprefix(f"{command[0]}: error: ").strip() for line in lines)
        raise (TrainerError if _UNSURE.search(said) else PermanentError)(f"{command[0]} says: {said.rstrip('.')}.")
    return done.stdout


def _in_login_shell(program: str) -> str | None:
    """Some sites put Slurm on the path only there. Its folder is then used from now on."""
    with suppress(OSError, subprocess.TimeoutExpired):  # There is no bash.
        said = subprocess.run(["bash", "-lc", f"command -v {program}"], capture_output=True, text=True, timeout=30)
        if (path := said.stdout.strip().rpartition("\n")[2]).endswith(f"/{program}"):
            os.environ["PATH"] += os.pathsep + os.path.dirname(path)
            return path
    return None


def submit(job_ids: list[str], script: str, options: list[str], env: dict[str, str], *, is_array: bool) -> None:
    """Submit one script for those jobs. Its comment is the first one's id.

    `options` are those of its `#SBATCH` lines. Only on the command line do they beat a site's `SBATCH_` variables.
    """
    first = folders.job_folder(job_ids[0])
    (first / "job.sh").write_text(script)
    for index, job_id in enumerate(job_ids):
        (folders.job_folder(job_id) / "submitting").write_text(job_ids[0])
        if is_array:
            (link := folders.BASE / "logs" / f"{job_ids[0]}-{index}").parent.mkdir(exist_ok=True)
            link.symlink_to(folders.job_folder(job_id) / "log")
    try:
        said = run(["sbatch", *options, "--parsable", str(first / "job.sh")], env)
        number, _, cluster = said.split()[-1].partition(";")
    except TrainerError as error:
        # A busy controller may have taken it all the same.
        if error.is_permanent or not (found := _submitted_as(job_ids[0])):
            raise
        number, cluster = found[0][0].partition("_")[0], found[0][1]
    for index, job_id in enumerate(job_ids):
        folder = folders.job_folder(job_id)
        if cluster:
            write_atomically(folder / "slurm-cluster", cluster.encode())
        write_atomically(folder / "slurm-id", (f"{number}_{index}" if is_array else number).encode())
    note_change()


def note_change() -> None:
    with suppress(OSError):  # Our folder has been removed.
        (folders.BASE / CHANGED).touch()


def note_doubt() -> None:
    if time.time() - _time_of(folders.BASE / CHANGED) > _OLDEST_S:
        note_change()


def _on(cluster: str) -> list[str]:
    """Return the arguments that send a command to a cluster. Without a name, it goes to the login node's."""
    return [f"--clusters={cluster}"] if cluster else []


def _squeue(cluster: str) -> dict[str, dict[str, str]]:
    fields = ("id", "state", "limit", "nodes", "comment", "reason")
    which = ["--all", "--array", "--states=all", f"--user={getpass.getuser()}"]  # The first adds hidden partitions.
    text = run(["squeue", *_on(cluster), *which, "--noheader", "--format=%i|%T|%l|%N|%k|%r"])
    rows = (dict(zip(fields, line.split("|", len(fields) - 1), strict=False)) for line in text.splitlines())
    return {row["id"]: row for row in rows if "reason" in row}


def _ask_for(number: str, cluster: str) -> dict[str, str] | None:
    """Return the row of a job that a listing lacks, or None if the controller itself says that it has no such job.

    A listing leaves out jobs for many reasons, and a site may wrap `squeue`, so an absence from it proves nothing.
    """
    try:
        text = run(["scontrol", *_on(cluster), "--all", "--oneliner", "show", "job", number])
    except TrainerError as error:
        if re.search(r"Invalid job id|Job \S+ not found", str(error)):  # The second is for a task of an array.
            return None
        raise TrainerError(str(error)) from None
    found = dict(reversed(re.findall(r"\b(JobState|TimeLimit|Reason)=(\S+)", text)))
    if "JobState" not in found:
        raise TrainerError(f"Slurm neither lists its job {number}, nor says that it has ended.")
    return {"state": found["JobState"], "limit": found.get("TimeLimit", ""), "reason": found.get("Reason", "None")}


def _submitted_as(job_id: str) -> list[tuple[str, str]]:
    """Find the number and cluster of each job of a submission that `sbatch` has not confirmed, by its comment."""
    script = folders.job_folder(job_id) / "job.sh"
    named = _CLUSTERS.findall(script.read_text()) if script.exists() else []
    clusters = named[-1] if named else os.environ.get("SBATCH_CLUSTERS", "")
    rows = ((number, cluster, row) for cluster in clusters.split(",") for number, row in _squeue(cluster).items())
    return [(number, cluster) for number, cluster, row in rows if row["comment"].endswith(job_id)]


def _queue(cluster: str) -> tuple[dict[str, Any], float]:
    """The user's jobs, and when they were asked for. All times are by the clock of the home's file system."""
    path = folders.BASE / f"queue{f'.{cluster}' if cluster else ''}.json"
    with hold_lock(folders.BASE / "queue.lock") as lock:
        os.utime(lock.fileno())
        now, asked, changed = os.fstat(lock.fileno()).st_mtime, _time_of(path), _time_of(folders.BASE / CHANGED)
        fresh_s = min(max(_FRESH_S, (asked - changed) * _BACK_OFF), _OLDEST_S)
        if not 0 <= now - asked < fresh_s:
            try:
                answer: dict[str, Any] = {"jobs": _squeue(cluster)}
            except TrainerError as error:
                answer = {"trouble": str(error)}
            write_atomically(path, json.dumps(answer).encode())
            os.utime(path, (now, now))
            return answer, now
        return json.loads(path.read_bytes()), asked


def _time_of(path: Path) -> float:
    """Opening a file, unlike `stat`, gets past what NFS has cached."""
    with suppress(OSError), path.open("rb") as file:  # There is none.
        return os.fstat(file.fileno()).st_mtime
    return 0


def _identity(folder: Path) -> tuple[str, str]:
    """Return the job's number and cluster, if it has been submitted. A home that cannot be read raises."""

    def read(name: str) -> str:
        with suppress(FileNotFoundError):  # There is none.
            return (folder / name).read_text()
        return ""

    return read("slurm-id"), read("slurm-cluster")


def _about_unlisted(folder: Path, asked: float) -> dict[str, Any]:
    """Return the job's `row`, or the `trouble` in asking for it. Slurm is asked once for each listing that lacks it."""
    path = folder / "unlisted.json"
    with suppress(FileNotFoundError):  # It has been in every listing so far.
        if (earlier := json.loads(path.read_bytes()))["asked"] >= asked:
            return dict(earlier)
    try:
        answer: dict[str, Any] = {"row": _ask_for(*_identity(folder))}
    except TrainerError as error:
        answer = {"trouble": str(error)}
    write_atomically(path, json.dumps(answer | {"asked": asked}).encode())
    return answer


def look(job_id: str) -> dict[str, Any]:
    """What the job's files say, and its row of the queue. `is_row_current` unless the files are newer."""
    number, cluster = _identity(folder := folders.job_folder(job_id))
    if not number:
        return {}
    os.listdir(folder)  # NFS would go on saying that a new file is absent.
    files = ("host", "lead-port", "ended", "log", "requeues")
    facts: dict[str, Any] = {name: workers.text_of(folder / name) for name in files}
    if closes_at := workers.text_of(folder / "0/run" / CLOSING):
        facts["closes_in_s"] = int(closes_at) - time.time()
    answer, asked = _queue(cluster)
    is_current = asked > max(_time_of(folder / name) for name in ("slurm-id", "host", "lead-port", "ended"))
    row = answer.get("jobs", {}).get(number)
    if not row and is_current and "jobs" in answer and not _has_ended(folder):
        answer = _about_unlisted(folder, asked)
        row = answer.get("row")
    facts |= {"id": number, "row": row, "is_row_current": is_current and "trouble" not in answer}
    return facts | {
        "trouble": answer.get("trouble", ""),
        "reader": workers.look(job_id, 0),
        "has_run": workers.has_run(job_id),
    }


def address_of(job_id: str) -> tuple[str, int]:
    """Find the address of the job's lead, or of the worker on this host that has taken its place."""
    folder = folders.job_folder(job_id)
    if workers.look(job_id, 0)["lives"]:
        return "127.0.0.1", workers.port_of(job_id)
    return (folder / "host").read_text().strip(), int((folder / "lead-port").read_text())


def remove(job_id: str, patience_s: float) -> None:
    """Cancel the job unless it ends by itself within `patience_s`, wait until it has, and remove its folder."""
    folder, deadline = folders.job_folder(job_id), time.monotonic() + patience_s
    number, cluster = _identity(folder)
    if number:
        while not _has_ended(folder) and time.monotonic() < deadline:
            time.sleep(0.005)
        if not _has_ended(folder):
            _cancel(number, cluster)
    elif comment := workers.text_of(folder / "submitting"):  # Its submission was cut off.
        for number, cluster in _submitted_as(comment):
            _cancel(number, cluster)
    for link in folders.BASE.glob(f"logs/{workers.text_of(folder / 'submitting')}-*"):
        with suppress(OSError):  # It was another trial's, and has just been removed.
            if link.readlink().parent == folder:
                link.unlink()
    workers.remove(job_id)


def _has_ended(folder: Path) -> bool:
    return workers.text_of(folder / "ended").strip().isdigit()


def _cancel(number: str, cluster: str) -> None:
    with suppress(PermanentError):  # It has ended and been forgotten, or else the wait below says that it has not.
        run(["scancel", *_on(cluster), number])
    note_change()
    pause_s, deadline = 0.2, time.monotonic() + _LEAVING_S
    while (row := _squeue(cluster).get(number) or _ask_for(number, cluster)) and row["state"] not in ENDED:
        if time.monotonic() > deadline:
            raise TrainerError(f"Slurm is still ending its job {number}.")
        time.sleep(pause_s := min(2 * pause_s, 5))
