"""The shell code that runs a job in its `--image`.

Compute nodes are often offline, so Apptainer pulls a registry's image on the login node, to a file in our folder.
"""

import hashlib
import re
import shlex

from ...options.spec import JobSpec
from ...runtime.hosts.folders import IMAGES
from .. import remote

NO_RUNNER = "--image needs Apptainer, Singularity or Pyxis, and none is on the path"
_FIND = """\
image={image} pulled={pulled}
runner=$(command -v apptainer || command -v singularity)
"""
_RUN = """\
if [[ $runner ]]; then
  [[ -e $pulled ]] && image=$pulled
  inside=("$runner" --quiet exec{nv} --env PYTHONNOUSERSITE=1 {binds} "$image")
elif srun --help | grep -q container-image; then
  pyxis=(--container-image="${{image#docker://}}" --container-mounts={mounts} --container-workdir="$PWD")
else
  echo "{missing}" >&2; exit 1
fi
"""
_NAME_REGISTRY = "[[ ! $runner || -e $image || $image == *://* ]] || image=docker://$image\n"
# Apptainer's own cache is in the home folder, whose quota may be small.
_PULL = """\
[[ $runner && $image == *://* ]] || exit 0
{unless_there}mkdir -p "${{pulled%/*}}" && part=$(mktemp -d "$pulled.XXXXXX") || exit
trap 'rm -rf "$part"' EXIT
"$runner" --quiet pull --disable-cache "$part/image.sif" "$image" && mv "$part/image.sif" "$pulled"
"""
_UNLESS_THERE = '[[ -e $pulled ]] && exec touch "$pulled"\n'


def is_path(image: str) -> bool:
    return "://" not in image and bool(re.search(r"^[/~.]|\.(sif|simg|sqsh)$", image))


def _finding(image: str, base: str) -> str:
    pulled = f"{base}/{IMAGES}/{hashlib.sha256(image.encode()).hexdigest()[:16]}.sif"
    word = f"~/{shlex.quote(image[2:])}" if image.startswith("~/") else shlex.quote(image)
    return _FIND.format(image=word, pulled=shlex.quote(pulled)) + ("" if is_path(image) else _NAME_REGISTRY)


def container(spec: JobSpec, binds: list[str]) -> str:
    """Write the lines that set the variable `inside` for Apptainer, or `pyxis`. The first of `binds` is our folder."""
    if not spec.image:
        return ""
    mounts = [f"{each.source}:{each.path}{':ro' if each.read_only else ''}" for each in remote.mounts(spec)]
    mounts = [*(f"{path}:{path}" for path in binds), *mounts]
    return _finding(spec.image, binds[0]) + _RUN.format(
        nv=" --nv" if spec.gpus else "",
        binds=shlex.join(word for mount in mounts for word in ("--bind", mount)),
        mounts=shlex.quote(",".join(mounts)),
        missing=NO_RUNNER,
    )


def pulling(setup: str, image: str, base: str, *, is_forced: bool) -> list[str]:
    """Build the command that pulls the image on the login node. Without Apptainer there, it does nothing."""
    return [
        "bash",
        "-lc",
        setup + _finding(image, base) + _PULL.format(unless_there="" if is_forced else _UNLESS_THERE),
    ]
