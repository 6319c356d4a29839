"""The advice for a file that compiled code has missed in a remote job. The messages are the libraries' own."""

from pathlib import Path

import pytest

from jupyter_trainer.capture.results import exceptions
from jupyter_trainer.runtime.folder.layout import Layout


@pytest.mark.parametrize(
    ("error", "included"),
    [
        (FileNotFoundError(2, "No such file or directory", "my data/a.bin"), "'my data/a.bin'"),
        (FileNotFoundError("No such file or directory (os error 2): my data/a.bin"), "'my data/a.bin'"),
        (FileNotFoundError(2, "Failed to open local file 'b.bin'. Detail: [errno 2] No such file"), "b.bin"),
        (RuntimeError("unable to open file <b.bin> in read-only mode: No such file or directory (2)"), "b.bin"),
        (OSError('IO Error: No files found that match the pattern "my data/*.bin"'), "'my data'"),
        (FileNotFoundError("No such file or directory: nowhere.bin"), None),
        (OSError("'b.bin' is damaged"), None),
    ],
)
def test_missed_file_that_is_here_is_named_with_the_way_out(error, included, tmp_path):
    Path("my data").mkdir()
    for name in ("my data/a.bin", "b.bin"):
        Path(name).touch()
    (layout := Layout(tmp_path)).plan.write_text('{"name": "job"}')
    hint = exceptions.hint(error, layout, {}, is_remote=True)
    assert f"Add --include {included}, or" in hint if included else hint is None
