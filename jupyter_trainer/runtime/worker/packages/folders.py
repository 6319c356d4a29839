"""Makes the folder of a virtual environment, and reads what it has."""

import site
from importlib import metadata
from pathlib import Path

from ... import system
from ...folder import disk
from ...folder.plan import normal_name


def underneath() -> list[str]:
    """List the folders of this Python's own packages."""
    return [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()


def create(environment: Path) -> None:
    """Make an empty one that sees this Python's packages."""
    if environment.exists():
        disk.remove_tree(environment)
    system.create_environment(environment)
    (site_of(environment) / "underneath.pth").write_text(
        "".join(f"import site; site.addsitedir({path!a})\n" for path in underneath())
    )


def site_of(environment: Path) -> Path:
    return next(environment.glob(system.PACKAGES))


def distributions(environment: Path, *, also_underneath: bool = False) -> dict[str, metadata.Distribution]:
    """Find the distributions by name. Of several with one name, it is the one that an import would find."""
    sites = [str(site_of(environment)), *(underneath() if also_underneath else ())]
    found = (each for folder in reversed(sites) for each in sorted(Path(folder).glob("*.*-info")))
    return {
        normal_name(each.stem.partition("-")[0]): metadata.PathDistribution(each) for each in found if each.is_dir()
    }
