"""The main function that installs a job's packages ahead of it, on a login node: its own nodes may have no internet."""

import json
import sys
from pathlib import Path

from ...errors import TrainerError
from ..folder.plan import Plan
from ..worker import packages


def main() -> None:
    cache, requirements, secret_env = json.loads(sys.argv[1])
    try:
        packages.environment(Path(cache), Plan("", requirements=requirements, secret_env=secret_env), lambda line: None)
    except TrainerError as error:
        sys.exit(str(error))
