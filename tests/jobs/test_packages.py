"""`--packages` and `-r`, with the real pip and wheels made here."""

import pytest

from tests.support.packages import wheel


@pytest.mark.slow
def test_packages_lie_over_the_kernels_own_and_are_cached(kernel, folder, home):
    wheel(folder, "extra", "1.0")
    wheel(folder, "tabulate", "99.0")
    wheel(folder, "cloudpickle", "0.1")
    (folder / "needs.txt").write_text("--no-index\n--find-links .\ntabulate==99.0\ncloudpickle==0.1\nnumpy\n")
    kernel.run("import numpy as np; ones = np.ones(2)")
    code = (
        "%%train --packages extra -r needs.txt --out found\nimport extra, tabulate, matplotlib.pyplot as plt\n"
        "found = [extra.__version__, tabulate.__version__, ones.sum(), plt.get_backend()]"
    )
    assert not kernel.run(code).stdout
    assert kernel.value("found") == ["1.0", "99.0", 2, "agg"]
    assert "Successfully installed" in kernel.run("%train logs").stdout
    assert list(home.glob("environments/*/lib/*/site-packages/**/cloudpickle*.pyc")), "what no job imports is compiled"
    kernel.run(code)
    assert not kernel.run("%train logs").stdout
    assert kernel.attempt("%%train\nimport extra").error[0] == "ModuleNotFoundError"
    assert kernel.run("%%train\nimport tabulate; print(tabulate.__version__ == '99.0')").stdout == "False\n"
    kernel.run("%train clean --all")
    assert not [path for path in (home / "environments").iterdir() if path.is_dir()]


@pytest.mark.slow
def test_package_that_cannot_be_installed_stops_the_job_before_the_cell(kernel, folder):
    message = kernel.refusal("%%train -e PIP_NO_INDEX=1 --packages no-such-thing\nopen('ran', 'w')")
    assert "No matching distribution found for no-such-thing" in message
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    "lines", ["./mine-1.0-py3-none-any.whl", pytest.param("-f .\nmine", marks=pytest.mark.thorough)]
)
@pytest.mark.thorough
def test_each_project_gets_its_own_wheel_also_after_a_rebuild(kernel, folder, lines):
    for project, code in (("one", "first"), ("two", "second"), ("two", "rebuilt")):
        (folder / project).mkdir(exist_ok=True)
        (folder / project / "needs.txt").write_text(f"--no-index\n{lines}")
        wheel(folder / project, "mine", "1.0", f"print({code!r})")
        kernel.run(f"import os; os.chdir({str(folder / project)!r})")
        assert kernel.run("%%train -r needs.txt --no-return\nimport mine").stdout == f"{code}\n"


def test_secret_in_pips_output_is_masked(kernel, folder, home):
    (folder / "needs.txt").write_text(f"--index-url file://{folder}/${{TOKEN}}/simple\nno-such-thing")
    kernel.run("import os; os.environ['TOKEN'] = 'hunter' + '2'")
    message = kernel.refusal("%%train --name hidden -r needs.txt --secret-env TOKEN\npass")
    log = kernel.run("del os.environ['TOKEN']\n%train logs hidden").stdout
    assert "/********/simple" in log
    stored = b"".join(path.read_bytes() for path in (home / "jobs/hidden").iterdir() if path.is_file())
    assert b"hunter2" not in message.encode() + stored
