"""`input()`, `getpass()`, pdb and `continue`."""

import json

import pytest

from tests.support.editor import Editor
from tests.support.kernel import eventually
from tests.watching.test_debug import offered

EVERYWHERE = pytest.mark.backends("local", "folders", "docker", "podman", "kubernetes")
ALSO_IN_A_SESSION = pytest.mark.parametrize("session", ["", pytest.param("--session s", marks=pytest.mark.slow)])
PASSWORD = "correct horse"


@EVERYWHERE
@ALSO_IN_A_SESSION
@pytest.mark.plain_on("local")
@pytest.mark.ci_on("local", "folders")
def test_ranks_are_asked_once_and_a_password_is_stored_nowhere(kernel, home, session):
    kernel.run("from getpass import getpass")
    cell = kernel.start(
        f"%%train --nproc 2 {session}\nprint('before'); name = input('Name? ')\n"
        "login = {'word': (word := getpass('Word? '))}; print(name, len(word))"
    )
    assert kernel.asked() == {"prompt": "Name? ", "password": False}
    kernel.until(lambda cell: "before" in cell.stdout)
    kernel.answer("Ada")
    assert kernel.asked() == {"prompt": "Word? ", "password": True}
    kernel.answer(PASSWORD)
    assert (kernel.finish().error, cell.warnings, cell.stdout.count("Ada 13\n")) == (None, "", 2)
    assert kernel.value("[name, word, login]") == ["Ada", PASSWORD, {"word": PASSWORD}]
    assert not [path for path in home.rglob("*") if path.is_file() and PASSWORD.encode() in path.read_bytes()]


@pytest.mark.slow
def test_background_job_says_that_it_asks_and_attach_answers(kernel, cli):
    kernel.run("%%train --background --name asks\nage = int(input('Age? '))")
    eventually(lambda: "Waiting for input, which `%train attach asks`" in cli("get"))
    assert "attach asks` answers it" in cli("continue", code=1)
    kernel.start("%train attach")
    assert kernel.asked()["prompt"] == "Age? "
    kernel.answer("36")
    assert (kernel.finish().error, kernel.value("age")) == (None, 36)
    assert not kernel.run("%train attach").error


def test_without_a_front_end_it_fails_as_the_plain_cell_does(kernel):
    errors = []
    for first_line in ("", "%%train\n"):
        kernel.start(f"{first_line}input()", allow_stdin=False)
        errors.append(kernel.finish().error)
    assert errors[0] == errors[1]
    assert errors[0][0] == "StdinNotImplementedError"
    assert "a sweep's trial cannot ask" in kernel.attempt("%%train --sweep n=[1]\ninput(n)").warnings


@pytest.mark.parametrize("line", ["input()", "breakpoint()"])
@pytest.mark.slow
def test_interrupt_ends_a_prompt_and_keeps_the_variables(kernel, line):
    kernel.start(f"%%train\nkept = 1\n{line}\nkept = 2")
    kernel.asked()
    kernel.interrupt()
    assert (kernel.finish().error[0], kernel.value("kept")) == ("KeyboardInterrupt", 1)


@EVERYWHERE
@ALSO_IN_A_SESSION
@pytest.mark.plain_on("local")
@pytest.mark.ci_on("local")
def test_pdb_reads_steps_and_changes_and_then_examines_a_failure(kernel, session):
    kernel.run("def ratio(top):\n    bottom = top - 4\n    return top / bottom")
    cell = kernel.start(f"%%train --debug-on-error {session}\na = 1\nbreakpoint()\na += 1\nb = a * 2\nratio(b)")
    kernel.reply_to_pdb("p a + 40", "next", "next", "!a = 2", "p 'at', a", "continue", "p top, bottom", "up", "c")
    assert kernel.finish().error == ("ZeroDivisionError", "division by zero")
    shown = ["-> breakpoint()", "41", "-> a += 1", "-> b = a * 2", "('at', 2)", "-> return top / bottom", "(4, 0)"]
    assert [line for line in cell.stdout.splitlines() if line[0] != ">"] == [*shown, "-> ratio(b)"]
    assert (cell.stderr, cell.warnings, kernel.value("b")) == ("", "", 4)


@pytest.mark.slow
def test_pdb_stops_in_each_round_and_quits_and_steps_off_the_end(kernel):
    cell = kernel.start("%%train\nfor i in range(3): breakpoint()")
    kernel.reply_to_pdb("c", "p 'round', i", "quit")
    kernel.finish()
    assert kernel.value("i") == 1
    assert "('round', 1)" in cell.stdout
    kernel.start("%%train\nbreakpoint()\nend = 1")
    kernel.reply_to_pdb("step", "step")
    assert (kernel.finish().error, kernel.value("end")) == (None, 1)


@pytest.mark.slow
def test_editor_takes_over_from_pdb_on_the_port_that_the_server_gives_too(kernel, new_server):
    server = new_server()
    cell = kernel.start("%%train --name held\nbreakpoint()\nn = 1\nn = 2\nn = 3")
    kernel.reply_to_pdb("next", "next")
    kernel.asked()
    config, source = offered(kernel)
    assert server.call("jobs/held/debug", "POST")["launch_config"] == config
    assert any(bundle.get("text/html", "").startswith("<details>") for bundle in cell.bundles.values())
    editor = Editor(config)
    assert (editor.stopped(), editor.evaluate("n")) == ([(source, 4)], "1")
    editor.go("next")
    assert editor.stopped() == [(source, 5)]
    editor.go()
    assert (kernel.finish().error, cell.stderr, kernel.value("n")) == (None, "", 3)


@EVERYWHERE
@pytest.mark.slow
@pytest.mark.ci_on("folders")
def test_continue_lets_all_ranks_go_on_and_withdraws_the_prompt(kernel, cli):
    kernel.start("%%train --nproc 2\nfor i in range(3): breakpoint()")
    assert kernel.asked()["prompt"].endswith("] (Pdb) ")
    facts = json.loads(cli("get", "--json"))
    assert facts["is_held"]
    assert facts["reason"].endswith("at breakpoint() in line 2 of the cell, for up to 10 min; then it goes on")
    assert "goes on" in cli("continue")
    assert (kernel.finish().error, kernel.value("i")) == (None, 2)
    assert "does not wait for a debugger. It is Complete." in cli("continue", code=1)
