"""Hosts that ask for a password, a second factor or a passphrase."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import pexpect
import psutil
import pytest

from jupyter_trainer.backends.hosts import askpass, prompts
from tests.support import asking_host, machine
from tests.support.asking_host import ANSWERS, PASSPHRASE
from tests.support.backends import configure
from tests.support.hosts import with_ssh
from tests.support.kernel import eventually

PASSWORD = "123456"
"""That of the test bed's `login-mfa`."""
on_test_bed = pytest.mark.skipif("TESTBED_SSH_CONFIG" not in os.environ, reason="needs the test bed's hosts")
thorough = pytest.mark.thorough


@pytest.fixture
def host(tmp_path, home):
    if not machine.is_possible():
        pytest.skip("needs sshd, unshare and root")
    with asking_host.running(tmp_path / "host") as made:
        configure(backend="ssh", ssh_config=str(made.config), python=sys.executable)
        yield made


def reply(kernel, *answers):
    asked = []
    for answer in answers:
        asked.append(kernel.asked())
        kernel.answer(answer)
    assert all(each["password"] for each in asked)
    return [each["prompt"] for each in asked]


def run(kernel, code, *answers):
    """Run a cell that must ask just so often. One that asks again is stuck."""
    kernel.start(code)
    reply(kernel, *answers)
    assert not kernel.finish().error, kernel.cell.traceback
    return kernel.cell


def run_headless(kernel, code):
    kernel.start(code, allow_stdin=False)
    return kernel.finish()


def processes_of(kernel):
    return psutil.Process(kernel.manager.provisioner.pid).children(recursive=True)


def cut_connection(kernel):
    (ssh,) = (each for each in processes_of(kernel) if each.name() == "ssh")
    ssh.kill()


def shell_command(*words):
    return [sys.executable, "-c", "import sys; from jupyter_trainer.frontend.cli import main; sys.exit(main())", *words]


@on_test_bed
@pytest.mark.backends("ssh")
def test_password_is_asked_for_once_for_each_connection(backend, new_kernel, tmp_path):
    kernel = new_kernel(**with_ssh(tmp_path, f'echo "$*" >>{tmp_path}/logins; exec $ssh "$@"'))
    kernel.run("%train config -b slurm --host login-mfa")
    kernel.start("%%train\n6 * 7")
    assert reply(kernel, "a wrong one", PASSWORD) == ["ada@login's password: "] * 2
    assert (kernel.finish().result, "Permission denied, please try again." in kernel.cell.said()) == ("42", True)
    assert all(each["ok"] for each in kernel.command("doctor -b slurm"))
    kernel.run("%%train --name later --background\nimport time; time.sleep(600)")
    logins = (tmp_path / "logins").read_text().count("BatchMode")
    cut_connection(kernel)
    kernel.eventually(lambda: "logs in again" in str(kernel.command("get later")))
    kernel.run("%train list")
    assert (tmp_path / "logins").read_text().count("BatchMode") == logins
    assert "later is Stopped" in run(kernel, "%train stop later", PASSWORD).said()


@on_test_bed
@thorough
@pytest.mark.backends("ssh")
@pytest.mark.parametrize(
    "where", ["-b ssh --host login-mfa", "-b slurm --host login-mfa", "--host login-mfa --host box1 --nodes 1"]
)
def test_sweep_asks_once(backend, new_kernel, where):
    kernel = new_kernel()
    run(kernel, f"%%train {where} --as sweep --sweep n=1,2\nm = 2 * n", PASSWORD)
    assert kernel.value("[job.result()['m'] for job in sweep.jobs]") == [2, 4]
    kernel.run("%train clean --all")


@on_test_bed
@thorough
@pytest.mark.backends("ssh")
@pytest.mark.parametrize("reuse", ["--session s", "--keep-warm 5m"])
def test_lasting_worker_is_reached_again_with_one_answer(backend, new_kernel, reuse):
    kernel, cell = new_kernel(), f"%%train --host login-mfa {reuse}\nimport os; os.getppid()"
    first = run(kernel, cell, PASSWORD).result
    assert kernel.run(cell).result == first
    cut_connection(kernel)
    kernel.eventually(lambda: not any(each.name() == "ssh" for each in processes_of(kernel)))
    assert run(kernel, cell, PASSWORD).result == first
    kernel.run("%train end s" if "session" in reuse else "%train clean --all")


@pytest.mark.slow
def test_answers_are_nowhere_and_only_a_waiting_cell_logs_in_again(host, new_kernel, home, tmp_path):
    kernel = new_kernel()
    waits = f"import os, time\nprint('begun')\nwhile not os.path.exists('{tmp_path}/' + 'go'): time.sleep(0.05)\nx = 7"
    kernel.start(f"%%train --host asks --name long\n{waits}")
    assert reply(kernel, *ANSWERS) == ["(root@box) Look at your phone.\nPassword: "] * 2
    kernel.until(lambda cell: "begun" in cell.stdout)
    seen = [repr(kernel.cell), *(repr([each.cmdline(), each.environ()]) for each in processes_of(kernel))]
    cut_connection(kernel)
    kernel.asked()
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    connections = host.connections

    other = new_kernel()
    other.eventually(lambda: "`%train attach` in a notebook" in str(other.command("get long")))
    assert "long" in other.run("%train list").said()
    assert host.connections == connections
    (tmp_path / "go").touch()
    run(other, "%train attach long", *ANSWERS)
    assert (other.value("x"), host.connections, host.verdicts) == (7, connections + 1, ["right"] * 4)
    seen += [path.read_bytes().decode(errors="replace") for path in home.rglob("*") if path.is_file()]
    assert not [text for text in seen for answer in ANSWERS if answer in text]


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("asks", marks=thorough), "behind"])
def test_host_is_sent_no_answer_that_the_user_has_not_typed(host, new_kernel, name):
    kernel, cell = new_kernel(), f"%%train --host {name}\n1"
    assert "only a running cell or a terminal can ask" in run_headless(kernel, cell).error[1]
    kernel.start(cell)
    kernel.asked()
    kernel.interrupt()
    assert kernel.finish().error[0] == "KeyboardInterrupt"
    kernel.start(cell)
    reply(kernel, "\x04")
    assert "got no answer" in kernel.finish().error[1]
    kernel.start(cell)
    kernel.asked()
    kernel.kill()
    eventually(lambda: host.is_quiet)
    assert host.verdicts == []


@thorough
@pytest.mark.parametrize("options", ["", "--sweep n=1,2", "--session s"])
def test_waiting_cell_outlasts_a_lost_network_and_asks_again(host, new_kernel, tmp_path, options):
    away = f'[ -e {tmp_path}/away ] && [[ $* = *BatchMode* ]] && echo >>{tmp_path}/away && exit 255; exec $ssh "$@"'
    kernel = new_kernel(**with_ssh(tmp_path, away))
    waits = f"import os\nos.system('cd {tmp_path}; touch begun; until [ -e go ]; do sleep 0.1; done')"
    kernel.start(f"%%train --host asks {options}\n{waits}")
    reply(kernel, *ANSWERS)
    kernel.eventually((tmp_path / "begun").exists)
    (tmp_path / "away").touch()
    cut_connection(kernel)
    kernel.until(lambda _: len((tmp_path / "away").read_text()) > 2)
    (tmp_path / "away").rename(tmp_path / "go")
    reply(kernel, *ANSWERS)
    assert (kernel.finish().error, host.verdicts) == (None, ["right"] * 4)
    kernel.run("%train end s --discard" if "session" in options else "%train clean --all")


@thorough
def test_wrong_answers_end_the_cell_and_are_not_repeated(host, new_kernel):
    kernel = new_kernel()
    kernel.start("%%train --host asks\n1")
    reply(kernel, "one", "two", "three")
    assert "asks has not accepted your answers" in kernel.finish().error[1]
    assert (host.verdicts, kernel.command("list")) == (["wrong"] * 3, [])


@thorough
def test_jump_host_asks_too_and_a_person_may_take_long(host, new_kernel):
    kernel = new_kernel()
    kernel.start("%%train --host behind\n6 * 7")
    kernel.asked()
    (waiting,) = (each for each in processes_of(kernel) if "-oBatchMode=no" in each.cmdline())
    with pytest.raises(psutil.TimeoutExpired):  # Longer than any limit on a login without questions.
        waiting.wait(65)
    kernel.answer(ANSWERS[0])
    reply(kernel, ANSWERS[1], *ANSWERS)
    assert kernel.finish().result == "42"


@thorough
def test_passphrase_of_a_key_is_asked_for(host, new_kernel):
    kernel = new_kernel()
    kernel.start("%%train --host locked\n6 * 7")
    assert reply(kernel, "wrong", PASSPHRASE)[1].startswith("Enter passphrase for key")
    assert kernel.finish().result == "42"


@thorough
@pytest.mark.parametrize("name", ["asks", "behind"])
def test_host_key_that_is_no_longer_known_is_not_asked_about(host, new_kernel, name):
    run(new_kernel(), f"%train doctor -b ssh --host {name}", *ANSWERS * (2 if name == "behind" else 1))
    (host.folder / "known").write_text("")
    assert "is not known here" in new_kernel().refusal(f"%%train --host {name}\n1")
    assert not (host.folder / "known").read_text()


@thorough
def test_terminal_asks_without_echo_and_a_script_does_not_ask(host):
    program, *words = command = shell_command("doctor", "-b", "ssh", "--host", "asks")
    unattended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    assert "only a running cell or a terminal" in " ".join(unattended.stdout.split())
    terminal, shown = pexpect.spawn(program, words, encoding="utf-8", timeout=120), ""
    for answer in ANSWERS:
        terminal.expect_exact("Password: ")
        shown += terminal.before
        terminal.sendline(answer)
    shown += terminal.read()
    assert (terminal.wait(), host.verdicts) == (0, ["right"] * 2)
    assert not any(answer in shown for answer in ANSWERS)


def test_prompt_is_taken_only_with_the_token(home):
    taken = SimpleQueue()
    with prompts.received(taken.put) as variables:
        port, token = variables[askpass.ADDRESS].split()
        with socket.create_connection(("127.0.0.1", int(port))) as stranger:
            stranger.sendall(b"0" * len(token) + b'"Password: "\n')
            with suppress(ConnectionResetError):  # It has been hung up on all the same.
                assert stranger.recv(1) == b""
        assert taken.empty()
        command, text = [variables["SSH_ASKPASS"]], 'Choose:\n 1. "Push" $HOME\nCöde: '
        with subprocess.Popen([*command, text], env=variables, stdout=subprocess.PIPE, start_new_session=True) as asker:
            (prompt := taken.get(timeout=60)).answer("gehéim")
            assert (prompt.text, asker.stdout.read().decode()) == (text, "gehéim\n")
    assert not Path(command[0]).exists()
