"""A real debugpy, driven through the tunnel. The images have neither debugpy nor a network."""

import json
import os
import re
import time

import pytest

from jupyter_trainer.backends.base import SILENCE_S
from tests.support.backends import ADMIN, kubectl
from tests.support.editor import Editor, in_a_shell
from tests.support.kernel import eventually
from tests.support.server import served

EVERYWHERE = pytest.mark.backends("local", "docker", "kubernetes")
HELPERS = "def double(n):\n    twice = n * 2\n    return twice\n"
LOOP = "import time\nrounds = 0\nwhile rounds >= 0:\n    rounds += 1\n    time.sleep(0.05)"


def offered(kernel):
    """The launch configuration that a waiting cell shows, and the local copy of the cell."""
    text = kernel.until(lambda cell: cell.said("debug")).said("debug")
    config = json.JSONDecoder().raw_decode(text[text.index("\n{") + 1 :])[0]
    return config, re.search(r"breakpoints in (\S+)\.\n", text)[1]


@EVERYWHERE
@pytest.mark.ci_on("local", "docker", "ssh")
def test_break_read_step_and_continue_in_the_cell_and_in_a_module(kernel, folder):
    (folder / "helpers.py").write_text(HELPERS)
    kernel.run("import helpers\nstart = 20")
    cell = kernel.start("%%train --debug\nn = start + 1\nprint('n is', n)\nanswer = helpers.double(n)\nprint('end')")
    config, source = offered(kernel)
    assert "Waiting for a debugger before its first line, for up to 10 min" in cell.said("status")
    editor = Editor(config, {source: [3], folder / "helpers.py": [3]})
    assert editor.stopped() == [(source, 3)]
    assert (editor.variables()["n"], cell.stdout) == ("21", "")
    editor.go("next")
    assert editor.stopped() == [(source, 4)]
    kernel.until(lambda cell: cell.stdout == "n is 21\n")
    editor.go()
    assert editor.stopped() == [(str(folder / "helpers.py"), 3), (source, 4)]
    assert editor.evaluate("twice + 1") == "43"
    editor.go("stepOut")
    editor.stopped()
    editor.go()
    assert (kernel.finish().error, cell.stdout, cell.stderr, cell.warnings) == (None, "n is 21\nend\n", "", "")
    assert kernel.value("[answer, [name for name in globals() if 'pydev' in name]]") == [42, []]


@EVERYWHERE
@pytest.mark.ci_on("local")
@pytest.mark.slow
def test_job_that_runs_is_attached_to_left_and_attached_to_again(kernel, backend):
    kernel.run(f"%%train --background --as job\nimport sys; print('debugpy' in sys.modules, sys.gettrace())\n{LOOP}")
    eventually(lambda: kernel.value("job.logs()") == ["False None"])
    config, source = kernel.value("[(session := job.debug()).launch_config, str(session.source_path)]")
    assert kernel.command("debug")["launch_config"] == config
    editor = Editor(config, {source: [6]})
    assert editor.stopped() == [(source, 6)]
    before = int(editor.evaluate("rounds"))
    editor.detach()
    eventually(lambda: kernel.command("get")["reason"] == "")
    editor = Editor(config, {source: [6]})
    editor.stopped()
    assert int(editor.evaluate("rounds")) > before
    # A job that is paused can still be stopped, and keeps its variables.
    assert kernel.value("job.stop() or [job.status, job.logs()[0]]") == ["Stopped", "False None"]
    kernel.run("job.pull()")
    assert kernel.value("rounds") > before


@EVERYWHERE
@pytest.mark.ci_on("local")
@pytest.mark.slow
def test_breakpoint_and_error_each_hold_the_job(kernel):
    kernel.run("def ratio(top):\n    bottom = top - 4\n    return top / bottom")
    cell = kernel.start("%%train --debug-on-error\nkept = 4\nbreakpoint()\nratio(kept)")
    config, source = offered(kernel)
    assert "for a debugger at breakpoint() in line 3 of the cell" in cell.said("status")
    editor = Editor(config)
    assert editor.stopped()[0] == (source, 3)
    editor.detach()
    kernel.until(lambda cell: "where it raised ZeroDivisionError" in cell.said("status"))
    editor = Editor(config)
    assert [line for _, line in editor.stopped()] == [3, 4]
    assert editor.variables().items() >= {"top": "4", "bottom": "0"}.items()
    assert "top / bottom" in editor.ask("source", **editor.frames[0]["source"])["content"]
    editor.go()
    assert kernel.finish().error == ("ZeroDivisionError", "division by zero")
    assert "debug_waits.py" not in cell.traceback
    assert kernel.value("kept") == 4


@pytest.mark.backends("local", "kubernetes")
@pytest.mark.usefixtures("libraries")
@pytest.mark.slow
@pytest.mark.ci_on("local")
def test_chosen_rank_is_debugged_while_the_others_wait_past_their_timeout(kernel):
    kernel.start(
        "%%train --nodes 2 --debug --debug-rank 1\nimport datetime, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo', timeout=datetime.timedelta(milliseconds=1))\n"
        "total = torch.ones(1); breakpoint()\ndist.all_reduce(total)\ndist.destroy_process_group()"
    )
    editor = Editor(offered(kernel)[0])
    editor.stopped()
    assert editor.evaluate("total.add_(40).dim() * dist.get_rank()") == "1"
    kernel.until(lambda cell: "attached to rank 1" in cell.said("status"))
    editor.go()
    assert not kernel.finish().error
    assert kernel.value("total.item()") == 42


@EVERYWHERE
@pytest.mark.thorough
def test_debugger_stays_attached_while_its_user_thinks(kernel):
    kernel.start("%%train --nodes 2 --debug --debug-rank 1\nanswer = 42\nbreakpoint()")
    editor = Editor(offered(kernel)[0])
    editor.stopped()
    time.sleep(SILENCE_S + 2)
    assert editor.evaluate("answer") == "42"
    editor.go()
    assert not kernel.finish().error


@pytest.mark.backends("docker")
@pytest.mark.parametrize("python", ["3.10", "3.12"])
def test_running_job_of_another_python_is_debugged(kernel, python):
    kernel.run(f"%%train --background --image python:{python}-slim\n{LOOP}\nbreakpoint()\nend = 1")
    facts = kernel.command("debug")
    editor = Editor(facts["launch_config"], {facts["source_path"]: [5]})
    assert editor.stopped() == [(facts["source_path"], 5)]
    editor.evaluate("rounds = -9")
    editor.go()
    assert editor.stopped() == [(facts["source_path"], 7)]
    editor.go("next")
    assert editor.stopped() == [(facts["source_path"], 8)]
    editor.detach()
    assert kernel.run("%train attach").stderr == ""


@pytest.mark.backends("docker")
@pytest.mark.slow
@pytest.mark.parametrize("python", [pytest.param("3.11", marks=pytest.mark.thorough), "3.12"])
@pytest.mark.parametrize("line", ["breakpoint()", "pass"])
def test_interrupt_ends_a_paused_job_and_keeps_its_variables(kernel, python, line):
    kernel.start(f"%%train --debug --image python:{python}-slim\nkept = 1\n{line}\nkept = 2")
    config, source = offered(kernel)
    assert Editor(config, {source: [3] * (line == "pass")}).stopped() == [(source, 3)]
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert kernel.value("kept") == 1


def test_breakpoint_keeps_its_meaning_while_debugpy_is_being_loaded(kernel, folder):
    kernel.run(
        "%%train --background --as job\nimport os, sys, time\nsys.breakpointhook = lambda: 'own'; print('looping')\n"
        "while not os.path.exists('loaded'): assert breakpoint() == 'own'; time.sleep(0.001)"
    )
    eventually(lambda: kernel.value("job.logs()") == ["looping"])
    kernel.run("job.debug()")
    (folder / "loaded").touch()
    eventually(lambda: kernel.value("job.status") != "Running")
    assert kernel.value("job.status") == "Complete"


@pytest.mark.slow
def test_every_wait_for_a_debugger_ends(kernel):
    cell = kernel.attempt(
        "%%train --debug --debug-on-error --debug-timeout 0.3\nfor i in range(1000): breakpoint()\n{}['key']"
    )
    assert cell.error == ("KeyError", "'key'")
    assert cell.said("note").count("No debugger came within the --debug-timeout of 0.3 s.") == 2
    kernel.start("%%train --debug-on-error\n{}['key']")
    offered(kernel)
    kernel.interrupt()
    assert kernel.finish().error == ("KeyError", "'key'")
    assert not kernel.run("%%train --env PYTHONBREAKPOINT=0\nbreakpoint()").said("debug")


@pytest.mark.thorough
def test_failed_ranks_are_kept_for_as_long_as_the_client_asks(kernel):
    kernel.start("%%train --nproc 2 --debug-on-error --debug-timeout 12\n{}['key']")
    editor = Editor(offered(kernel)[0])
    editor.stopped()
    for _ in range(13):
        assert editor.evaluate("__import__('time').sleep(1) or 1") == "1"
    assert kernel.finish().error == ("KeyError", "'key'")


@pytest.mark.slow
def test_breakpoint_as_last_statement_stops_there_and_not_after_detaching(kernel):
    cell = kernel.start("%%train\ndef last(n):\n    inner = n; breakpoint()\nfor i in range(3): last(i)\nbreakpoint()")
    editor = Editor(offered(kernel)[0])
    for expected in "01":
        assert [line for _, line in editor.stopped()] == [3, 4]
        assert editor.variables()["inner"] == expected
        editor.go() if expected == "0" else editor.detach()
    assert not kernel.finish().error
    assert "line 5 of the cell is passed over" in cell.said("note")


@pytest.mark.slow
def test_uncaught_exception_stops_a_client_that_asks_and_an_interrupt_hides_the_debugger(kernel):
    kernel.start("%%train\nbreakpoint()\nraise RuntimeError('Connection reset')")
    editor = Editor(offered(kernel)[0])
    editor.stopped()
    editor.ask("setExceptionBreakpoints", filters=["uncaught"])
    editor.go("next")
    assert editor.stopped()[0][1] == 3
    editor.go()
    assert editor.ask("exceptionInfo", threadId=editor.stopped() and editor.thread)["description"] == "Connection reset"
    editor.go()
    assert kernel.finish().error[0] == "RuntimeError"
    kernel.start("%%train\nbreakpoint()")
    Editor(offered(kernel)[0]).stopped()
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    assert "pydevd" not in kernel.cell.traceback


@pytest.mark.slow
def test_forked_worker_runs_past_breakpoints(kernel):
    kernel.start(
        "%%train --debug\nimport multiprocessing\ndef work(n):\n    breakpoint()\n    return n + 1\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: print(pool.map(work, [1]))\ndel pool"
    )
    config, source = offered(kernel)
    Editor(config, {source: [5]})
    assert kernel.finish().stdout == "[2]\n"
    assert "passed over in a child process" in kernel.cell.stderr


@pytest.mark.slow
def test_what_cannot_be_debugged_is_explained(kernel, cli):
    assert "Give one from 0 to 1" in kernel.refusal("%%train --nproc 2 --debug-rank 2\n1")
    assert "debugpy.listen" in cli("submit", "--debug", "true", code=2)
    cli("submit", "sleep 600")
    assert "is a shell command" in cli("debug", code=1)
    kernel.run("%%train\n1")
    assert "has ended. Run it again with --debug" in cli("debug", code=1)
    assert "has no rank 1" in cli("debug", "--rank", "1", code=2)


@pytest.mark.slow
def test_kernel_with_other_internals_gets_the_editors_route(new_kernel):
    kernel = new_kernel()
    kernel.run("get_ipython().kernel.do_debug_request = lambda request: None")
    kernel.start("%%train --debug\n1")
    Editor(offered(kernel)[0])
    assert "internals are not as expected" in kernel.cell.said("debug")
    assert kernel.finish().result == "1"


@pytest.mark.backends("kubernetes")
def test_line_for_another_machine_works_there_under_another_account(kernel, tmp_path):
    kernel.start("%%train --debug\nanswer = 41\nanswer += 1")
    line = kernel.until(lambda cell: cell.said("debug")).said("debug").rpartition("first: jupyter trainer ")[2]
    laptop = {
        "JUPYTER_TRAINER_HOME": str(tmp_path / "laptop"),
        "JUPYTER_CONFIG_DIR": str(tmp_path),
        "KUBECONFIG": ADMIN,
    }
    with in_a_shell(*line.split(), "--vscode", env=os.environ | laptop, cwd=tmp_path) as facts:
        assert facts["source_path"].startswith(str(tmp_path / "laptop"))
        (config,) = json.loads((tmp_path / ".vscode/launch.json").read_text())["configurations"]
        editor = Editor(config, {facts["source_path"]: [3]})
        editor.stopped()
        assert editor.variables()["answer"] == "41"
        editor.detach()
    assert not kernel.finish().error
    assert kernel.value("answer") == 42


@pytest.mark.backends("kubernetes")
def test_pod_of_someone_else_is_debugged_and_forwarded_to(kernel, folder):
    task = "import debugpy, time; debugpy.listen(5679); debugpy.wait_for_client()\nstep = 7\ntime.sleep(600)\n"
    (folder / "task.py").write_text(task)
    script = 'cd /tmp; pip install -q debugpy; echo "$0" >task.py; python -m http.server -b 127.0.0.1 & python task.py'
    pod = f"task-{os.getpid()}"
    kubectl("run", pod, "--image", "python:3.11-slim", "--restart=Never", "--command", "--", "sh", "-c", script, task)
    try:
        assert f"Did you mean {pod}?" in kernel.refusal(f"%train debug --pod {pod}x")
        url = kernel.run(f"%train forward --pod {pod} 8000").said().split()[-1]
        eventually(lambda: served(f"{url}task.py") == task + "\n")
        eventually(lambda: ":162F " in kubectl("exec", pod, "--", "cat", "/proc/net/tcp"))
        with in_a_shell("debug", "--pod", pod, "--port", "5679") as facts:
            editor = Editor(facts["launch_config"], {folder / "task.py": [3]})
            assert editor.stopped() == [(str(folder / "task.py"), 3)]
            assert editor.variables()["step"] == "7"
    finally:
        kubectl("delete", "pod", pod, "--force")
