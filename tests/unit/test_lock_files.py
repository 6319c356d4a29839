"""`-r` with a lock file gives each machine what that lock means for it."""

import pytest
from packaging.requirements import Requirement

from jupyter_trainer.errors import OptionError
from jupyter_trainer.options.requirements import requirements_text
from jupyter_trainer.options.spec import JobSpec

INDEX = 'source = { registry = "https://example.org/simple" }'
UV = f"""
[[package]]
name = "mine"
version = "1"
source = {{ editable = "." }}
dependencies = [
    {{ name = "old", version = "1", marker = "python_version < '3.11'" }},
    {{ name = "old", version = "2", marker = "python_version >= '3.11'" }},
    {{ name = "tool", extra = ["colour"] }},
]
[package.dev-dependencies]
dev = [{{ name = "checks" }}]
[[package]]
name = "old"
version = "1"
{INDEX}
[[package]]
name = "old"
version = "2"
{INDEX}
[[package]]
name = "checks"
version = "1"
{INDEX}
[[package]]
name = "paint"
version = "3"
{INDEX}
dependencies = [{{ name = "tool" }}]
[[package]]
name = "tool"
version = "1"
source = {{ git = "https://example.org/tool.git?branch=main#abc123" }}
[package.optional-dependencies]
colour = [{{ name = "paint", marker = "sys_platform == 'win32'" }}]
"""
PYLOCK = """
lock-version = "1.0"
packages = [
    { name = "mine", directory = { path = "." } },
    { name = "old", version = "1", marker = "python_version < '3.11'", index = "https://example.org/simple" },
    { name = "old", version = "2", marker = "python_version >= '3.11'" },
    { name = "checks", version = "1", marker = "'dev' in dependency_groups" },
    { name = "paint", version = "3", marker = "sys_platform == 'win32'" },
    { name = "tool", vcs = { type = "git", url = "https://example.org/tool.git", commit-id = "abc123" } },
]
"""


@pytest.mark.parametrize(("name", "text"), [("uv.lock", UV), ("pylock.toml", PYLOCK)], ids=["uv", "pylock"])
def test_each_machine_gets_its_own_part_of_a_lock(name, text, tmp_path):
    def needed(python_version, sys_platform):
        machine = {"python_version": python_version, "sys_platform": sys_platform}
        chosen = (each for each in map(Requirement, packages) if not each.marker or each.marker.evaluate(machine))
        return sorted(each.url or f"{each.name}{each.specifier}" for each in chosen)

    (path := tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    index, *packages = requirements_text(JobSpec(requirements=str(path))).splitlines()
    tool = "git+https://example.org/tool.git@abc123"
    assert index == "--extra-index-url https://example.org/simple"
    assert [needed("3.10", "linux"), needed("3.12", "win32")] == [[tool, "old==1"], [tool, "old==2", "paint==3"]]
    path.write_text(text[:-9])
    with pytest.raises(OptionError, match="is no lock file that can be read"):
        requirements_text(JobSpec(requirements=str(path)))
