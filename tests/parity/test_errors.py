"""Errors and interrupts, as the cell shows them."""

import time

import IPython
import psutil
import pytest

from tests.support.kernel import eventually

TREE = """
import subprocess, time
steps = [1]
children = [subprocess.Popen(["sleep", "600"], start_new_session=detached).pid for detached in (False, True)]
print(*children, __import__("os").getpid())
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_tree(kernel, rest, options=""):
    kernel.start(f"%%train {options}{TREE}{rest}")
    return [int(pid) for pid in kernel.until(lambda cell: cell.stdout.endswith("\n")).stdout.split()]


@pytest.mark.backends
def test_traceback_has_the_jobs_frames_and_none_of_ours(kernel):
    kernel.run("def ratio(a, b):\n    return a / b")
    cell = kernel.attempt("%%train --env TOKEN=hunter2\nx = 1\n\nratio(x, 0)")
    assert cell.error == ("ZeroDivisionError", "division by zero")
    assert "----> 4 ratio(x, 0)" in cell.traceback
    assert "----> 2     return a / b" in cell.traceback
    assert cell.traceback.count("Cell In[" if IPython.version_info >= (8,) else "/ipykernel_") == 2
    for ours in ("hunter2", "jupyter_trainer", "jupyter-trainer", "run_cell_magic"):
        assert ours not in cell.traceback
    assert not cell.stderr
    assert not kernel.value("hasattr(__import__('ast').parse('x').body[0].value.ctx, 'lineno')")
    assert "return a / b" in kernel.run("%train logs").stdout
    assert kernel.command("get")["reason"] == "ZeroDivisionError: division by zero"


def test_cause_keeps_its_traceback(kernel):
    cell = kernel.attempt("%%train\ntry:\n    {}['k']\nexcept KeyError as e:\n    raise ValueError('v') from e")
    assert "----> 3     {}['k']" in cell.traceback
    assert "direct cause" in cell.traceback


def test_exception_that_cannot_be_pickled_keeps_its_type(kernel):
    kernel.run("import sys, threading\nclass Busy(Exception): pass")
    cell = kernel.attempt("%%train\ndef fail():\n    e = Busy('now'); e.lock = threading.Lock(); raise e\nfail()")
    assert cell.error == ("Busy", "now")
    assert kernel.value("sys.last_type is Busy")


@pytest.mark.backends
@pytest.mark.parametrize(("code", "status"), [(0, "Complete"), (3, "Failed")])
@pytest.mark.ci_on("local")
def test_exit_is_raised_in_the_cell(kernel, code, status):
    assert kernel.attempt(f"%%train\nx = 1\nraise SystemExit({code})").error == ("SystemExit", str(code))
    assert (kernel.value("x"), kernel.command("get")["status"]) == (1, status)


@pytest.mark.backends
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("os._exit(0)", "exited with code 0"),
        ("os.kill(os.getpid(), 9)", "SIGKILL (signal 9) before it had finished. It probably ran out of memory"),
    ],
)
def test_process_that_dies_is_no_success(kernel, code, message):
    assert message in kernel.refusal(f"%%train\nimport os; print('last words'); {code}")
    assert kernel.cell.stdout == "last words\n"
    assert "No variables came back" in kernel.cell.warnings


@pytest.mark.parametrize(
    ("cell", "magic"),
    [("%matplotlib qt", "%matplotlib qt"), ("%%bash\nls", "%%bash"), ("def f():\n    %time %who", "%who")],
)
def test_other_magics_are_refused_by_name(kernel, cell, magic):
    assert kernel.refusal(f"%%train\n{cell}").startswith(f"{magic} cannot run in a job")
    assert kernel.command("list") == []


@pytest.mark.backends
@pytest.mark.ci_on("local")
def test_time_can_cover_the_cell(kernel):
    kernel.run("a = 2")
    cell = kernel.run("%%train\n%%time\nb = a + 1\nb")
    assert ("Wall time: " in cell.stdout, cell.result, kernel.value("b")) == (True, "3", 3)


def test_syntax_error_starts_nothing(kernel):
    cell = kernel.attempt("%%train\nx = 1\ny = (")
    assert cell.error[0] == kernel.attempt("x = 1\ny = (").error[0]
    assert "line 3" in cell.traceback
    assert "jupyter_trainer" not in cell.traceback
    assert kernel.command("list") == []


def test_interrupt_raises_in_the_job_keeps_its_work_and_ends_its_tree(kernel):
    pids = start_tree(kernel, "time.sleep(600)")
    kernel.interrupt()
    cell = kernel.finish()
    assert cell.error[0] == "KeyboardInterrupt"
    assert kernel.value("steps") == [1]
    assert kernel.command("get")["status"] == "Stopped"
    eventually(lambda: all(map(is_gone, pids)))


@pytest.mark.backends
def test_cell_may_handle_the_interrupt(kernel):
    kernel.start(
        "%%train\nimport time\ntry:\n    print('in'); time.sleep(600)\nexcept KeyboardInterrupt:\n    saved = 1"
    )
    kernel.until(lambda cell: cell.stdout)
    kernel.interrupt()
    assert not kernel.finish().error
    assert (kernel.value("saved"), kernel.command("get")["status"]) == (1, "Complete")


@pytest.mark.slow
def test_interrupt_waits_for_an_agent_that_does_not_answer_at_first(kernel, home):
    kernel.start("%%train --name deaf\nimport time; kept = 1; print('in'); time.sleep(600)")
    kernel.until(lambda cell: cell.stdout)
    secret = home / "jobs/deaf/secret"
    right = secret.read_bytes()
    secret.write_bytes(b"wrong")
    kernel.interrupt()
    time.sleep(7)
    secret.write_bytes(right)
    assert (kernel.finish().error[0], kernel.value("kept")) == ("KeyboardInterrupt", 1)


def test_second_interrupt_kills(kernel):
    stubborn = "while True:\n    try: print('go'); time.sleep(600)\n    except KeyboardInterrupt: print('no')"
    kernel.start(f"%%train{TREE}{stubborn}")
    pids = kernel.until(lambda cell: "go" in cell.stdout).stdout.split()[:3]
    kernel.interrupt()
    kernel.until(lambda cell: "no" in cell.stdout)
    kernel.interrupt()
    assert "was stopped. Killed" in kernel.finish().error[1]
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))


@pytest.mark.backends
@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_timeout_fails_the_job_and_keeps_its_work(kernel):
    assert "--timeout of 6 s" in kernel.refusal("%%train --timeout 6s\nimport time; done = 1; time.sleep(600)")
    assert (kernel.value("done"), kernel.command("get")["status"]) == (1, "Failed")


def test_killed_agent_fails_the_job_and_takes_its_processes_along(kernel):
    pids = start_tree(kernel, "time.sleep(600)")
    psutil.Process(pids[-1]).parent().kill()
    assert "worker ended before the job did" in kernel.finish().error[1]
    eventually(lambda: all(map(is_gone, pids)))
