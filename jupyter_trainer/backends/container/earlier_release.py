"""The runtime for a stopped container that an earlier release has made. A container's command cannot be changed."""

import io
import zipfile

from .. import bundle

_PROGRAMS = ("jupyter_trainer/runtime/agent/__init__.py", "jupyter_trainer/runtime/agent/main.py")
"""The modules whose `main` an earlier release's container command calls."""
_HAND_OVER = """\
import json, sys
from jupyter_trainer.runtime.worker import main as worker

def main():
    sys.argv[1] = json.dumps(json.loads(sys.argv[1]) | {"revisit": True})
    worker.main()
"""


def runtime() -> bytes:
    """Pack this release's runtime, so that the old command starts a worker that only hands over the results."""
    data = io.BytesIO(bundle.zipped())
    with zipfile.ZipFile(data, "a") as archive:
        for name in _PROGRAMS:
            archive.writestr(name, _HAND_OVER)
    return data.getvalue()
