"""A job hashes strings as its kernel does, wherever the kernel's seed is known."""

import psutil
import pytest

from tests.support.server import fetch

SHOW = "print(hash('token'), list(set('the quick brown fox jumps over a lazy dog'.split())))"


@pytest.mark.backends("local", "docker", "ssh")
@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_job_has_the_kernels_seed_whatever_the_variable_says_later(new_kernel):
    kernel = new_kernel(PYTHONHASHSEED="77")
    plain = kernel.run(f"import os; os.environ['PYTHONHASHSEED'] = '5'\n{SHOW}").stdout
    for options in ("", "--session s"):
        assert kernel.run(f"%%train {options}\n{SHOW}").stdout == plain
    assert kernel.run(f"%%train --env PYTHONHASHSEED=6\n{SHOW}").stdout != plain


@pytest.mark.slow
def test_server_gives_each_kernel_a_seed_of_its_own(new_server):
    server = new_server()
    for _ in range(2):
        assert fetch(f"{server.url}api/kernels?token={server.token}", "POST")[0] == 201
    kernels = [each for each in psutil.Process(server._process.pid).children() if "ipykernel" in str(each.cmdline())]
    assert len({int(each.environ()["PYTHONHASHSEED"]) for each in kernels}) == 2
