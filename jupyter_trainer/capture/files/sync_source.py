"""`--sync-mode`: fetches code on the notebook's side, so that a job needs no network and no password."""

import os
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ...errors import OptionError, TrainerError, without_secrets
from ...options.spec import JobSpec

_LOGIN = [f"{prefix}_{part}" for prefix in ("GIT_SYNC", "GITSYNC") for part in ("USERNAME", "PASSWORD")]
_REFS = ("GITSYNC_REF", "GIT_SYNC_REV", "GIT_SYNC_BRANCH")
_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$GIT_SYNC_USERNAME" "$GIT_SYNC_PASSWORD"; }; f'


@dataclass
class Code:
    files: dict[str, Path]
    """The fetched files, by their paths in the job's working folder. They last as long as this object."""
    spec: JobSpec
    """The job's options without the login, and with the commit in place of a branch."""
    note: str
    scratch: TemporaryDirectory[str]


def without_login(spec: JobSpec) -> JobSpec:
    """git-sync's login is for the fetch alone, and is never stored."""
    env = {name: value for name, value in spec.env.items() if name not in _LOGIN}
    return replace(spec, env=env, secret_env=tuple(name for name in spec.secret_env if name not in _LOGIN))


def fetch(spec: JobSpec) -> Code:
    source = os.path.expanduser(spec.sync_source or "")
    if re.match(r"https?://[^/]*@|\w+://[^/]*:[^/]*@", source):
        raise OptionError(
            "--sync-source has a login in it, which would be stored with the job. "
            "Give that as GIT_SYNC_USERNAME and GIT_SYNC_PASSWORD, with --env or in the environment."
        )
    scratch, stored = TemporaryDirectory(prefix="trainer-code-"), without_login(spec)
    root, name = Path(scratch.name), re.split(r"[/:\\]", source.rstrip("/\\").removesuffix("/.git"))[-1]
    if spec.sync_mode == "git":
        place = f"code/{name.removesuffix('.git').strip('.') or 'repository'}"
        commit = _check_out(source, spec, root)
        stored, note = replace(stored, sync_ref=commit), f"{place} is {spec.sync_source} at commit {commit[:12]}."
    elif Path(source).is_dir():
        # As with rsync, a slash at the end means the folder's contents.
        root, note = Path(source), ""
        place = "code" if source.endswith("/") else f"code/{root.resolve().name}"
    else:
        _run(["rsync", "--recursive", "--links", "--perms", "--", source, f"{root}/"], "Check --sync-source.")
        place, note = "code", ""
    return Code({f"{place}/{path.relative_to(root).as_posix()}": path for path in _files(root)}, stored, note, scratch)


def _files(root: Path) -> list[Path]:
    """List the code's files, without links that lead out of it: those could name any file of the user's."""
    paths = (path for path in sorted(root.rglob("*")) if ".git" not in path.relative_to(root).parts)
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(root.resolve())]


def _check_out(source: str, spec: JobSpec, folder: Path) -> str:
    given = {name: value for name, value in (os.environ | dict(spec.env)).items() if name in _LOGIN}
    login = {name.replace("GITSYNC", "GIT_SYNC"): value for name, value in given.items()}
    ref = spec.sync_ref or next((spec.env[name] for name in _REFS if spec.env.get(name, "HEAD") != "HEAD"), "HEAD")
    source = os.path.abspath(source) if os.path.exists(source) else source
    # For that server alone, as a submodule may lie on another.
    server = match[0] if login and (match := re.match(r"https?://[^/]+", source)) else None
    helper = ["-c", "credential.helper=", "-c", f"credential.{server}.helper={_HELPER}"] if server else []
    advice = "Check --sync-source and --sync-ref; a private repository needs GIT_SYNC_USERNAME and GIT_SYNC_PASSWORD."

    def git(*words: str) -> str:
        return _run(["git", "-C", str(folder), *helper, *words], advice, login | {"GIT_TERMINAL_PROMPT": "0"})

    git("init")
    git("remote", "add", "--", "origin", source)
    try:
        git("fetch", "--depth=1", "--", "origin", ref)
        ref = "FETCH_HEAD"
    except TrainerError:
        # Not every server gives a commit by its id, or a shallow copy.
        is_commit = bool(re.fullmatch("[0-9a-f]{4,64}", ref))
        git("fetch", "--", "origin", *([] if is_commit else [ref]))
        ref = ref if is_commit else "FETCH_HEAD"
    git("checkout", "--detach", ref)
    if (folder / ".gitmodules").exists():
        git("submodule", "update", "--init", "--recursive")
    return git("rev-parse", "HEAD")


def _run(command: list[str], advice: str, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except FileNotFoundError:
        raise TrainerError(f"--sync-mode {command[0]} needs {command[0]} on this machine. Install it.") from None
    if done.returncode:
        first_line = done.stderr.strip().partition("\n")[0].rstrip(".")
        secrets = [value for name, value in (env or {}).items() if name.endswith("PASSWORD")]
        raise TrainerError(f"The code cannot be fetched: {without_secrets(first_line, secrets)}. {advice}")
    return done.stdout.strip()
