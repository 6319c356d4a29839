"""Lets a remote job's Python see all of the project's files, though it has been sent only some.

This is the one place where Python's functions for files are wrapped. Each tries the node's own disk first, where that
is safe, and else asks the worker (`worker/files/unsent.py`). Audit hooks would not do, as they do not see `stat`.
"""

import errno
import glob
import os
import pathlib
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from types import ModuleType
from typing import Any

from ...errors import TrainerError
from ..folder.listings import FOLDER, Entries, Entry
from ..imports import when_imported
from ..processes import RUNTIME_ROOT
from ..protocol import messages
from ..protocol.wire import Channel, Message
from ..variables import scans
from . import link

_H5F_ACC_TRUNC = 2
_root = ""
_idle: list[Channel] = []
"""A question has its channel to itself, as a thread or a signal's handler may ask another meanwhile."""


def watch(root: str) -> None:
    """From now on, ask about the paths in that folder; also in the processes that this one forks or spawns."""
    global _root
    is_first, _root = not _root, os.path.join(root, "")
    if is_first:
        os.register_at_fork(after_in_child=_idle.clear)
        _wrap(os, _IN_OS)
        _wrap(sys.modules["builtins"], {"open": _open})
        for module, arounds in _COMPILED_READERS.items():
            when_imported(module, partial(_wrap, arounds=arounds))
        for module in ("multiprocessing.spawn", "joblib.externals.loky.backend.spawn"):
            when_imported(module, partial(_wrap, arounds={"get_preparation_data": _pass_on}))
    for source in list(scans.in_use):  # A session's tables would miss the files that the notebook has added since.
        with suppress(TrainerError):  # The worker warns of it, and this cell may not need that table.
            _bring(source)


class _Call:
    """One call of a wrapped function."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self._function, self._arguments, self.options = function, arguments, options

    def run(self) -> Any:
        return self._function(*self._arguments, **self.options)

    def argument(self, index: int, *names: str, default: Any = None) -> Any:
        if index < len(self._arguments):
            return self._arguments[index]
        return next((self.options[name] for name in names if name in self.options), default)

    @property
    def path(self) -> Any:
        return self.argument(0, "path", "file", "src", "database", "source", "filename", "input_file")

    def ask(self, action: str, *, follows: bool = True) -> Message:
        return _ask(action, self.path, self.options.get("dir_fd", self.options.get("src_dir_fd")), follows)


def _ask(action: str, path: Any, folder: int | None, follows: bool) -> Message:
    """Ask the worker about a path, which may go by the descriptor of a `folder`. Outside the root, it has no answer."""
    try:
        text = os.fsdecode(path)
        if not os.path.isabs(text):
            text = os.path.join(os.getcwd() if folder is None else os.readlink(f"/proc/self/fd/{folder}"), text)
    except (TypeError, OSError):  # It is no path, or has none.
        return {}
    if not path or "\0" in text or not f"{os.path.normpath(text)}/".startswith(_root):
        return {}
    try:
        answer = _exchange(messages.AboutFile(action, text, follows, rank=link.rank))
    except OSError as error:
        answer = {"problem": f"The job cannot find out about {text}: {error}."}
    if "problem" in answer:
        raise TrainerError(answer["problem"])  # No OSError, which would pass for a file that is not there.
    if answer.get("is_under_a_file"):
        raise _error(errno.ENOTDIR, path)
    return answer


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


def _exchange(question: messages.AboutFile) -> Message:
    try:
        channel = _idle.pop()
    except IndexError:
        channel = Channel(link.dial())
    try:
        channel.send(question.encode())
        answer = channel.receive()[0]
    except BaseException:  # After an interrupt, it would give this answer to the next question.
        channel.close()
        raise
    _idle.append(channel)
    return answer


def _stat(call: _Call, *, follows: bool = True) -> Any:
    with suppress(FileNotFoundError):  # The notebook may have it.
        return call.run()
    entry = call.ask("look", follows=follows and call.options.get("follow_symlinks", True)).get("entry")
    if not entry:
        return call.run()
    size, date_ns, mode = entry
    # Each needs a number of its own, or any two would count as the same file.
    number = (1 << 32) + zlib.crc32(os.fsencode(os.path.abspath(call.path)))
    times = {f"st_{kind}time{unit}": at for kind in "amc" for unit, at in (("", date_ns / 1e9), ("_ns", date_ns))}
    fields = (mode, number, 0, 1, os.getuid(), os.getgid(), size, *[date_ns // 10**9] * 3)
    return os.stat_result(fields, times | {"st_blksize": 4096, "st_blocks": -(-size // 512), "st_rdev": 0})


def _access(call: _Call) -> Any:
    if call.run():
        return True
    with suppress(NotADirectoryError):  # Then there is no access.
        if entry := call.ask("look", follows=call.options.get("follow_symlinks", True)).get("entry"):
            return not call.argument(1, "mode") & os.X_OK or bool(entry[2] & stat.S_IXUSR)
    return call.run()


def _after_a_miss(call: _Call, *, action: str = "read", follows: bool = True) -> Any:
    with suppress(FileNotFoundError):  # The notebook may have it.
        return call.run()
    call.ask(action, follows=follows)
    return call.run()


def _before(call: _Call, *, action: str, follows: bool = True) -> Any:
    call.ask(action, follows=follows)
    return call.run()


def _open(call: _Call) -> Any:
    mode = str(call.argument(1, "mode", default="r"))
    if call.argument(7, "opener"):  # That calls `os.open`, and maybe for another path.
        return call.run()
    return _open_as(call, may_create="r" not in mode, truncates="w" in mode)


def _open_descriptor(call: _Call) -> Any:
    flags = call.argument(1, "flags", default=0)
    return _open_as(call, may_create=bool(flags & os.O_CREAT), truncates=flags & (os.O_TRUNC | os.O_EXCL) == os.O_TRUNC)


def _open_as(call: _Call, *, may_create: bool, truncates: bool) -> Any:
    if not may_create:
        return _after_a_miss(call)
    if not truncates:
        return _before(call, action="read")
    was_there = call.ask("drop").get("was_there")  # First, or it might arrive in the place of the new one.
    try:
        return call.run()
    except BaseException:
        if was_there:
            call.ask("restore")
        raise


def _remove(call: _Call) -> None:
    try:
        call.run()
    except FileNotFoundError:
        if not call.ask("look", follows=False).get("entry"):
            call.run()  # It may have been a link or a folder, which is there now.
    call.ask("drop", follows=False)


def _make_folder(call: _Call) -> None:
    if call.ask("look", follows=False).get("entry"):
        raise _error(errno.EEXIST, call.path)
    call.run()


def _remove_folder(call: _Call) -> None:
    if call.ask("list", follows=False).get("entries"):
        raise _error(errno.ENOTEMPTY, call.path)
    call.run()


def _rename(call: _Call) -> None:
    target = (call.argument(1, "dst"), call.options.get("dst_dir_fd"))
    if not call.ask("move", follows=False).get("is_out_of_reach"):
        _ask("move" if os.path.isdir(call.path) else "reach", *target, False)
    call.run()
    call.ask("drop", follows=False)
    _ask("drop", *target, False)


def _link(call: _Call, *, is_hard: bool) -> None:
    if is_hard:
        call.ask("read")
    _ask("move", call.argument(1, "dst"), call.options.get("dst_dir_fd", call.options.get("dir_fd")), False)
    call.run()


def _create_hdf5(call: _Call) -> Any:
    return _open_as(
        call, may_create=True, truncates=call.argument(1, "flags", default=_H5F_ACC_TRUNC) == _H5F_ACC_TRUNC
    )


def _read_table(call: _Call, *, is_lazy: bool = False) -> Any:
    for each in call.path if isinstance(call.path, list | tuple) else [call.path]:
        if isinstance(each, str | pathlib.PurePath) and each and "://" not in str(each):
            _bring(source := os.path.abspath(os.path.expanduser(each)))
            if is_lazy:
                scans.in_use.add(source)
    return call.run()


def _bring(source: str) -> None:
    """Get all the files of a table's source."""
    if not f"{source}/".startswith(_root):
        return
    if os.path.isdir(source):
        _ask("move", source, None, True)
        return
    for path in scans.files_of(source):
        with suppress(OSError):  # The library will say so in its own way.
            os.close(os.open(path, os.O_RDONLY))


def _absent_in(call: _Call) -> Entries | None:
    """Returns None outside the root."""
    path = "." if call.path is None else call.path
    answer = _ask("list", ".", path, True) if isinstance(path, int) else _ask("list", path, None, True)
    return answer.get("entries")


def _as_given(call: _Call, name: str) -> Any:
    return name if isinstance(call.path, int | None) or isinstance(os.fspath(call.path), str) else os.fsencode(name)


def _listdir(call: _Call) -> Any:
    absent = [_as_given(call, name) for name in _absent_in(call) or ()]
    return list(dict.fromkeys([*call.run(), *absent]))


def _scandir(call: _Call) -> Any:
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

    def __init__(self, call: _Call, name: Any, entry: Entry) -> None:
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
        return exec, (
            f"import sys; sys.path.append({RUNTIME_ROOT!r}); import {__name__} as it; it.watch({_root!r})",
            {},
        )


def _pass_on(call: _Call) -> Any:
    return {**call.run(), "jupyter_trainer": _Watching()}


_Around = Callable[[_Call], Any]
_IN_OS: dict[str, _Around] = {
    "stat": _stat,
    "lstat": partial(_stat, follows=False),
    "access": _access,
    "open": _open_descriptor,
    "listdir": _listdir,
    "scandir": _scandir,
    **dict.fromkeys(("chdir", "chmod", "utime", "truncate", "statvfs"), _after_a_miss),
    "readlink": partial(_after_a_miss, action="look", follows=False),
    "mkdir": _make_folder,
    **dict.fromkeys(("remove", "unlink"), _remove),
    "rmdir": _remove_folder,
    **dict.fromkeys(("rename", "replace"), _rename),
    "link": partial(_link, is_hard=True),
    "symlink": partial(_link, is_hard=False),
}
_read_first = partial(_before, action="read")
_SCANNED_BY_POLARS = ("csv", "ipc", "lines", "ndjson", "parquet")
_COMPILED_READERS: dict[str, dict[str, _Around]] = {
    "sqlite3": {"connect": _read_first},
    "cv2": dict.fromkeys(("imread", "imreadmulti", "VideoCapture"), _read_first),
    "h5py.h5f": {"open": _read_first, "is_hdf5": _read_first, "create": _create_hdf5},
    "safetensors": {"safe_open": _read_first},
    "polars": {
        **{f"read_{kind}": _read_table for kind in (*_SCANNED_BY_POLARS, "parquet_metadata", "parquet_schema")},
        **{f"scan_{kind}": partial(_read_table, is_lazy=True) for kind in _SCANNED_BY_POLARS},
    },
    "pyarrow.dataset": {"dataset": _read_table},
    "pyarrow.csv": dict.fromkeys(("read_csv", "open_csv"), _read_first),
}
"""Compiled code gets no hook. Without a file, it fails, or goes on without a word. These are given theirs first."""
_ALIASES = {"_builtin_open", "bltn_open"}
"""Other names under which the standard library keeps `open`."""


class _Wrapper:
    """Like a built-in, it is no method of a class that holds it. It equals its original, and pickles as that."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any], around: _Around) -> None:
        update_wrapper(self, function, updated=())
        self._around = around

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._around(_Call(self.__wrapped__, arguments, options))

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> str:
        return self.__qualname__


class _ClassWrapper(_Wrapper):
    """Stands for a compiled class, whose constructor cannot be replaced: in checks, annotations and lists of bases."""

    __wrapped__: type

    def __init__(self, cls: type, around: _Around, module: ModuleType) -> None:
        super().__init__(cls, around)
        self.__module__ = module.__name__  # For pickle. A class from Rust says "builtins".

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, obj: object) -> bool:
        return isinstance(obj, self.__wrapped__)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    __ror__ = __or__


def _wrap(module: ModuleType, arounds: dict[str, _Around]) -> None:
    """Wrap those functions of a module, there and wherever a module has imported them so far."""
    originals = {name: function for name in arounds if (function := getattr(module, name, None))}
    wrappers = {
        id(old): _ClassWrapper(old, arounds[name], module) if isinstance(old, type) else _Wrapper(old, arounds[name])
        for name, old in originals.items()
    }
    names = {*arounds, *_ALIASES}
    for each in list(sys.modules.values()):
        # Not `vars`, which would load a lazy module.
        fields = object.__getattribute__(each, "__dict__") if issubclass(type(each), ModuleType) else {}
        fields.update({name: wrappers[key] for name in fields.keys() & names if (key := id(fields[name])) in wrappers})
    # Python 3.10's pathlib and 3.13's glob keep some in a class.
    for cls in (getattr(pathlib, "_NormalAccessor", None), getattr(glob, "_StringGlobber", None)):
        for name in names:
            if wrapper := wrappers.get(id(getattr(cls, name, None))):
                setattr(cls, name, wrapper)
