"""What the tests of SSH hosts and Slurm share."""

import os
from contextlib import contextmanager

from filelock import FileLock

from tests.support.backends import SSH_CONFIG, ssh


@contextmanager
def folder_on(host):
    """A new folder in the home there."""
    path = ssh(host, 'mktemp -d "$HOME/test-XXXXXX"').split()[-1]
    try:
        yield path
    finally:
        ssh(host, f"rm -rf {path}")


@contextmanager
def own_home(host, tmp_path):
    """Options for which the helper has a home of its own there, so that no other test's files are in it."""
    with folder_on(host) as home:
        (program := tmp_path / "bin/ssh").parent.mkdir(exist_ok=True)
        real = next(path for each in os.get_exec_path() if os.path.exists(path := f"{each}/ssh"))
        program.write_text(
            f'#!/bin/bash\necho "$*" >>{tmp_path}/logins\nexec {real} "${{@:1:$#-1}}" env HOME={home} sh'
        )
        program.chmod(0o755)
        yield home, {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}


def with_ssh(tmp_path, script):
    """The variables of a kernel whose `ssh` is that script. `$ssh` is the real one."""
    (program := tmp_path / "bin/ssh").parent.mkdir()
    real = next(path for each in os.get_exec_path() if os.path.exists(path := f"{each}/ssh"))
    program.write_text(f"#!/bin/bash\nssh={real}\n{script}\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}"}


def config_with(path, *lines):
    """An SSH config in which those lines win over the tests' own."""
    path.write_text("\n".join([*lines, f"Match all\nInclude {SSH_CONFIG or '~/.ssh/config'}\n"]))
    return path


def whole_cluster(tmp_path_factory):
    """Held by each test that takes GPUs or nodes from others."""
    return FileLock(tmp_path_factory.getbasetemp().parent / "slurm.lock")
