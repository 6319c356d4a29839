"""Lets a remote job's Python see all of the project's files, though it has been sent only some.

This is the one place where Python's functions for files are wrapped. Each tries the node's own disk first, where that
is safe, and else asks the worker (`file_questions.py`). Audit hooks would not do, as they do not see `stat`.
"""

import errno
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ..folder.listings import FOLDER, Entries, Entry
from ..imports import when_imported
from ..processes import RUNTIME_ROOT
from . import file_questions, native_readers, windows_paths
from .file_questions import after_a_miss, ask, ask_about, error_for, open_as
from .wrapping import Around, Call, wrap


def watch(root: str, on_windows: tuple[str, str] | None = None) -> None:
    """From now on, ask about the paths in that folder; also in the processes that this one forks or spawns.

    `on_windows` has the arguments of `windows_paths.watch`, if that is where the notebook is.
    """
    if on_windows:
        windows_paths.watch(*on_windows)
    is_first, file_questions.root = not file_questions.root, os.path.join(root, "")
    if is_first:
        wrap(os, windows_paths.over(_IN_OS))
        wrap(sys.modules["builtins"], windows_paths.over({"open": _open}))
        native_readers.watch()
        for module in ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn"):
            when_imported(module, partial(wrap, arounds={"get_preparation_data": _pass_on}))
    native_readers.begin_cell()


def _stat(call: Call, *, follows: bool = True) -> Any:
    with suppress(FileNotFoundError):  # The notebook may have it.
        return call.run()
    entry = ask(call, "look", follows=follows and call.options.get("follow_symlinks", True)).get("entry")
    if not entry:
        return call.run()
    size, date_ns, mode = entry
    # Each needs a number of its own, or any two would count as the same file.
    number = (1 << 32) + zlib.crc32(os.fsencode(os.path.abspath(call.path)))
    times = {f"st_{kind}time{unit}": at for kind in "amc" for unit, at in (("", date_ns / 1e9), ("_ns", date_ns))}
    fields = (mode, number, 0, 1, os.getuid(), os.getgid(), size, *[date_ns // 10**9] * 3)
    return os.stat_result(fields, times | {"st_blksize": 4096, "st_blocks": -(-size // 512), "st_rdev": 0})


def _access(call: Call) -> Any:
    if call.run():
        return True
    with suppress(NotADirectoryError):  # Then there is no access.
        if entry := ask(call, "look", follows=call.options.get("follow_symlinks", True)).get("entry"):
            return not call.argument(1, "mode") & os.X_OK or bool(entry[2] & stat.S_IXUSR)
    return call.run()


def _open(call: Call) -> Any:
    mode = str(call.argument(1, "mode", default="r"))
    if call.argument(7, "opener"):  # That calls `os.open`, and maybe for another path.
        return call.run()
    return open_as(windows_paths.with_encoding(call), may_create="r" not in mode, truncates="w" in mode)


def _open_descriptor(call: Call) -> Any:
    flags = call.argument(1, "flags", default=0)
    return open_as(call, may_create=bool(flags & os.O_CREAT), truncates=flags & (os.O_TRUNC | os.O_EXCL) == os.O_TRUNC)


def _remove(call: Call) -> None:
    try:
        call.run()
    except FileNotFoundError:
        if not ask(call, "look", follows=False).get("entry"):
            call.run()  # It may have been a link or a folder, which is there now.
    ask(call, "drop", follows=False)


def _make_folder(call: Call) -> None:
    if ask(call, "look", follows=False).get("entry"):
        raise error_for(errno.EEXIST, call.path)
    call.run()


def _remove_folder(call: Call) -> None:
    if ask(call, "list", follows=False).get("entries"):
        raise error_for(errno.ENOTEMPTY, call.path)
    call.run()


def _rename(call: Call) -> None:
    target = (call.argument(1, "dst"), call.options.get("dst_dir_fd"))
    if not ask(call, "move", follows=False).get("is_out_of_reach"):
        ask_about("move" if os.path.isdir(call.path) else "reach", *target, False)
    call.run()
    ask(call, "drop", follows=False)
    ask_about("drop", *target, False)


def _link(call: Call, *, is_hard: bool) -> None:
    if is_hard:
        ask(call, "read")
    ask_about("move", call.argument(1, "dst"), call.options.get("dst_dir_fd", call.options.get("dir_fd")), False)
    call.run()


def _absent_in(call: Call) -> Entries | None:
    """Returns None outside the root."""
    path = "." if call.path is None else call.path
    answer = ask_about("list", ".", path, True) if isinstance(path, int) else ask_about("list", path, None, True)
    return answer.get("entries")


def _as_given(call: Call, name: str) -> Any:
    return name if isinstance(call.path, int | None) or isinstance(os.fspath(call.path), str) else os.fsencode(name)


def _listdir(call: Call) -> Any:
    absent = [_as_given(call, name) for name in _absent_in(call) or ()]
    return list(dict.fromkeys([*call.run(), *absent]))


def _scandir(call: Call) -> Any:
    if (absent := _absent_in(call)) is None:
        return call.run()
    with call.run() as present:
        # A link's own entry would not find a target that is absent.
        found = {each.name: _Entry(call, each.name, "") if each.is_symlink() else each for each in present}
    unsent = (_Entry(call, _as_given(call, name), entry) for name, entry in absent.items())
    return _Scan([*found.values(), *(each for each in unsent if each.name not in found)])


class _Scan:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Scan":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())


class _Entry:
    """Stands for an `os.DirEntry`, which cannot be made."""

    def __init__(self, call: Call, name: Any, entry: Entry) -> None:
        self.name, self._entry = name, entry
        self._folder = call.path if isinstance(call.path, int) else None
        self.path = name if self._folder is not None else os.path.join("." if call.path is None else call.path, name)

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._folder, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_symlink(self) -> bool:
        return isinstance(self._entry, str)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks and self._leads_to(stat.S_ISDIR)) if self.is_symlink() else self._entry == FOLDER

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return (follow_symlinks and self._leads_to(stat.S_ISREG)) if self.is_symlink() else self._entry != FOLDER

    def _leads_to(self, is_kind: Callable[[int], bool]) -> bool:
        with suppress(OSError):  # It leads nowhere.
            return is_kind(self.stat().st_mode)
        return False


class _Watching:
    """Loading this in a spawned process has that watch the same folder."""

    def __reduce__(self) -> tuple[Any, ...]:
        # By then the process has only its `PYTHONPATH`, which the cell may have changed.
        importing = f"import sys; sys.path.append({RUNTIME_ROOT!r}); import {__name__} as it"
        return exec, (f"{importing}; it.watch({file_questions.root!r}, {windows_paths.notebook!r})", {})


def _pass_on(call: Call) -> Any:
    return {**call.run(), "jupyter_trainer": _Watching()}


_IN_OS: dict[str, Around] = {
    "stat": _stat,
    "lstat": partial(_stat, follows=False),
    "access": _access,
    "open": _open_descriptor,
    "listdir": _listdir,
    "scandir": _scandir,
    **dict.fromkeys(("chdir", "chmod", "utime", "truncate", "statvfs"), after_a_miss),
    "readlink": partial(after_a_miss, action="look", follows=False),
    "mkdir": _make_folder,
    **dict.fromkeys(("remove", "unlink"), _remove),
    "rmdir": _remove_folder,
    **dict.fromkeys(("rename", "replace"), _rename),
    "link": partial(_link, is_hard=True),
    "symlink": partial(_link, is_hard=False),
}
