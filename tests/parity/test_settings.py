"""What is said and stored about libraries' settings. `cases/silent_libraries.toml` has those that simply travel."""

import pytest


@pytest.mark.slow
def test_setter_in_the_job_that_cannot_be_read_is_named_and_the_advice_works(new_kernel):
    kernel, call = new_kernel(), "import sqlite3; sqlite3.register_adapter(bool, str)"
    assert "What sqlite3.register_adapter has set holds only in the job" in kernel.run(f"%%train\n{call}").warnings
    kernel.run(call)
    assert not kernel.run(f"%%train\n{call}").warnings


@pytest.mark.slow
def test_credential_on_a_library_is_stored_with_no_job(new_kernel, home):
    kernel = new_kernel(SERVICE_KEY="hunter2")
    kernel.run("import os, tabulate; tabulate.api_key = os.environ['SERVICE_KEY']")
    kernel.run("%%train\nprint(1)")
    again = "tabulate.api_key = os.environ['SERVICE_KEY']; print(len(tabulate.api_key))"
    assert kernel.run(f"%%train --secret-env SERVICE_KEY\n{again}").stdout == "7\n"
    assert not [path for path in (home / "jobs").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
