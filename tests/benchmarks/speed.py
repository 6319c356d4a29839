"""Times jupyter-trainer beside its peers, and prints the table of docs/performance.md."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import elsewhere
import in_a_session
import on_a_gpu
import on_hosts
import on_this_machine as here
import pytest
import real_work
import with_files
from bench import Bench

from jupyter_trainer.client import warm
from jupyter_trainer.client.registry import stored_jobs
from jupyter_trainer.jobs import home, sessions
from jupyter_trainer.sessions import upkeep
from tests.support import devices
from tests.support.backends import IMAGE, remove_package_volumes, why_absent

WORKLOADS = {
    each.__name__: each
    for each in (
        *(here.first, here.again, here.sweep, here.data, here.scaling, here.logs, here.training, here.listing),
        *(elsewhere.docker, elsewhere.kubernetes, elsewhere.transfer, elsewhere.far_cluster, elsewhere.narrow_link),
        elsewhere.tenfold_transfer,
        *(on_hosts.ssh_host, on_hosts.bare_host, on_hosts.slurm),
        *(in_a_session.session, in_a_session.new_process, in_a_session.ssh_session, in_a_session.cluster_session),
        in_a_session.scatter,
        *(on_a_gpu.gpu, on_a_gpu.gpu_session),
        *(real_work.small_objects, real_work.texts, real_work.model, real_work.eight_nodes),
        *(real_work.container_packages, real_work.cluster_packages),
        *(with_files.image_folder, with_files.large_project, with_files.many_files, with_files.ten_times_the_files),
    )
}
BACKENDS = {
    **dict.fromkeys(("docker", "texts", "eight_nodes", "container_packages"), "docker"),
    **dict.fromkeys(("kubernetes", "transfer", "far_cluster", "narrow_link", "tenfold_transfer"), "kubernetes"),
    **dict.fromkeys(("cluster_session", "cluster_packages", "image_folder", "large_project"), "kubernetes"),
    **dict.fromkeys(("ssh_host", "bare_host", "ssh_session", "many_files", "ten_times_the_files"), "ssh"),
    "slurm": "slurm",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of: {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {', '.join(unknown)}")
    print("| Work | Ours | Against | Theirs | Ratio | Target |\n|---|---|---|---|---|---|", flush=True)
    for name in arguments.workloads or WORKLOADS:
        if name in BACKENDS and (reason := why_absent(BACKENDS[name])):
            print(f"{name} is skipped: {reason}", file=sys.stderr)
            continue
        if name.startswith("gpu") and not devices.has_real_gpu():
            print(f"{name} is skipped: torch finds no NVIDIA GPU", file=sys.stderr)
            continue
        if name.endswith("packages") and not IMAGE:
            print(f"{name} is skipped: TEST_IMAGE is not set", file=sys.stderr)
            continue
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            for variable in ("JUPYTER_TRAINER_HOME", "JUPYTER_CONFIG_DIR", "IPYTHONDIR"):
                patch.setenv(variable, os.path.join(scratch, variable.lower()))
            if name not in BACKENDS:
                patch.setenv("KUBECONFIG", os.devnull)
            (bench := Bench(Path(scratch, "notebooks"), arguments.rounds)).folder.mkdir()
            try:
                WORKLOADS[name](bench)
            finally:
                for job in stored_jobs():
                    job.delete()
                for session in sessions.all_sessions():
                    upkeep.remove(session)
                warm.end_idle()
                remove_package_volumes(home.home())
        print(*bench.rows.values(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
