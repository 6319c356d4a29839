"""The entry point of the command `jupyter trainer`."""

import os
import sys

from .. import __version__
from ..errors import OptionError, TrainerError
from . import commands


def main() -> int:
    """Run a command. The exit code is 2 for a wrong option, 1 for other trouble, and 130 after an interrupt."""
    try:
        if sys.argv[1:] == ["--version"]:
            print(__version__)
        else:
            commands.run(sys.argv[1:])
        sys.stdout.flush()
    except TrainerError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, `head` for one, has had enough. Python must not flush again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
