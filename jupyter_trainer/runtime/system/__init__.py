"""What differs between Windows and the other systems. `posix.py` says what each name is for.

Windows only ever has the notebook and its local jobs, so `windows.py` may use the notebook's libraries.
"""

import sys

if sys.platform == "win32":
    from .windows import *  # noqa: F403
else:
    from .posix import *  # noqa: F403
