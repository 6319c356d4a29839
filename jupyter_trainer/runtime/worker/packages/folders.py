"""Makes the folder of a virtual environment, and reads what it has."""

import os
import site
import sys
from importlib import metadata
from pathlib import Path

from ...folder import disk
from ...folder.plan import normal_name


def underneath() -> list[str]:
    """List the folders of this Python's own packages."""
    return [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()


def create(environment: Path) -> None:
    """Make an empty one that sees this Python's packages. A host may lack `venv`, of which little is needed."""
    if environment.exists():
        disk.remove_tree(environment)
    python, name = os.path.realpath(sys.executable), "python{}.{}".format(*sys.version_info)
    (packages := environment / "lib" / f"{name}{sys.abiflags.replace('d', '')}" / "site-packages").mkdir(parents=True)
    (environment / "lib64").symlink_to("lib")
    (environment / "bin").mkdir()
    for each in ("python", "python3", name):
        (environment / "bin" / each).symlink_to(python)
    (environment / "pyvenv.cfg").write_text(f"home = {os.path.dirname(python)}\ninclude-system-site-packages = false\n")
    (packages / "underneath.pth").write_text(
        "".join(f"import site; site.addsitedir({path!a})\n" for path in underneath())
    )


def site_of(environment: Path) -> Path:
    return next(environment.glob("lib/*/site-packages"))


def distributions(environment: Path, *, also_underneath: bool = False) -> dict[str, metadata.Distribution]:
    """Find the distributions by name. Of several with one name, it is the one that an import would find."""
    sites = [str(site_of(environment)), *(underneath() if also_underneath else ())]
    found = (each for folder in reversed(sites) for each in sorted(Path(folder).glob("*.*-info")))
    return {
        normal_name(each.stem.partition("-")[0]): metadata.PathDistribution(each) for each in found if each.is_dir()
    }
