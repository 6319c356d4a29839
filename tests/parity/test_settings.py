"""What is said and stored about libraries' settings. `cases/silent_libraries.toml` has those that simply travel."""

import pytest

ADAPT = "sqlite3.register_adapter(bool, str)"
ASK = "print(sqlite3.connect(':memory:').execute('select ?', [True]).fetchone()[0])"


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", "--session s"])
def test_cell_that_would_lack_what_a_job_has_set_is_refused_and_the_advice_works(new_kernel, options):
    kernel = new_kernel()
    kernel.run(f"import sqlite3\ndef adapt(): {ADAPT}\nclass Store:\n    def ask(self): {ASK}\nstore = Store()")
    assert not kernel.run(f"%%train {options}\nadapt()").warnings
    kernel.run("print('no use of that library')")
    if options:
        assert kernel.run(f"%%train {options}\n{ASK}").stdout == "True\n"
    for code in (f"%%train\n{ASK}", "store.ask()"):
        assert "has called sqlite3.register_adapter" in kernel.refusal(code)
    assert kernel.run(f"{ADAPT}; store.ask()").stdout == "True\n"
    assert kernel.run(ASK).stdout == "True\n"


@pytest.mark.slow
def test_job_that_repeats_a_setter_stops_a_later_cell_only_if_it_sets_something_else(new_kernel):
    kernel = new_kernel()
    kernel.run(f"import sqlite3; {ADAPT}")
    kernel.run(f"%%train\n{ADAPT}")
    assert kernel.run(ASK).stdout == "True\n"
    kernel.run("%%train\nsqlite3.register_adapter(bool, float)")
    assert "run the cell again" in kernel.refusal(ASK)
    assert kernel.run(ASK).stdout == "True\n"


@pytest.mark.slow
def test_global_of_the_users_module_that_cannot_come_back_stops_the_cell_that_uses_the_module(new_kernel, folder):
    (folder / "feed.py").write_text("rows = None\ndef start():\n    global rows\n    rows = (x for x in [1])")
    kernel = new_kernel()
    kernel.run("import feed")
    assert "feed.rows did not come back" in kernel.run("%%train\nfeed.start()").warnings
    assert "has set feed.rows" in kernel.refusal("print(feed.rows is None)")


@pytest.mark.slow
def test_credential_on_a_library_is_stored_with_no_job(new_kernel, home):
    kernel = new_kernel(SERVICE_KEY="hunter2")
    kernel.run("import os, tabulate; tabulate.api_key = os.environ['SERVICE_KEY']")
    kernel.run("%%train\nprint(1)")
    again = "tabulate.api_key = os.environ['SERVICE_KEY']; print(len(tabulate.api_key))"
    assert kernel.run(f"%%train --secret-env SERVICE_KEY\n{again}").stdout == "7\n"
    assert not [path for path in (home / "jobs").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
