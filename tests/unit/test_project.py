"""The shape of the package, and docs that must match it."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from jupyter_trainer.backends import Backend, bundle, remote
from jupyter_trainer.frontend.commands import COMMANDS
from jupyter_trainer.options.parser import describe
from jupyter_trainer.options.spec import OPTIONS, backend_entry_points

ROOT = Path(__file__).parents[2]
(CONTRACT,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]


def imports(path):
    """Absolute names, each with whether it is imported when the module is."""
    tree, package = ast.parse(path.read_text()), path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), node in tree.body) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) - node.level + 1]] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from (([*base, *module, alias.name], node in tree.body) for alias in node.names)


def test_runtime_needs_only_the_standard_library_and_cloudpickle():
    paths = list((ROOT / "jupyter_trainer/runtime").rglob("*.py"))
    paths = [path for path in paths if path.parent.name != "studies"]  # That is imported only beside Optuna.
    paths.remove(ROOT / "jupyter_trainer/runtime/system/windows.py")  # No remote job runs there.
    needed = {name[0] for path in paths for name, at_import in imports(path) if at_import}
    assert needed - set(sys.stdlib_module_names) == {"cloudpickle", "jupyter_trainer"}


def test_windows_has_all_that_posix_has_and_nothing_else_asks_which_it_is():
    def public_names(path):
        body = ast.parse(path.read_text()).body
        targets = [each.targets[0] if isinstance(each, ast.Assign) else getattr(each, "target", None) for each in body]
        names = {node.id for each in filter(None, targets) for node in ast.walk(each) if isinstance(node, ast.Name)}
        return {name for name in names | {getattr(each, "name", "_") for each in body} if name[0] != "_"}

    system = ROOT / "jupyter_trainer/runtime/system"
    assert public_names(system / "windows.py") == public_names(system / "posix.py")
    others = (path for path in (ROOT / "jupyter_trainer").rglob("*.py") if path.parent != system)
    # `ssh` runs that one file alone.
    assert [path.name for path in others if re.search(r'"win32"|\bos\.name', path.read_text())] == ["askpass.py"]


def test_nothing_above_the_backends_names_one():
    """Exports are left out: they write Kubernetes manifests for other tools, whichever backend the job was on."""
    names = {name for name, entry in backend_entry_points().items() if entry.module.startswith("jupyter_trainer.")}
    layers = " ".join(CONTRACT["layers"]).split()
    for layer in {*layers[: layers.index("backends")]} - {"pipelines"}:
        for path in (ROOT / "jupyter_trainer" / layer).rglob("*.py"):
            texts = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
            modules = {part for name, _ in imports(path) if name[0] == "jupyter_trainer" for part in name}
            assert not names & (texts | modules), path


def test_typescript_has_the_types_that_python_has():
    subprocess.run([sys.executable, ROOT / "scripts/typescript-types", "--check"], check=True)


def test_backend_must_have_six_methods():
    assert Backend.__abstractmethods__ == {"render", "start", "inspect", "connect", "remove", "check"}


def test_bundle_has_only_the_runtime_and_leaves_a_secret_room():
    ours = {name.split("/")[1] for name in bundle.files() if name.startswith("jupyter_trainer/")}
    assert ours == {"__init__.py", "earlier_names.py", "errors.py", "version.py", "runtime"}
    assert len(bundle.zipped()) + remote.CARRIED_BYTES < 0.9 * 2**20


def test_reference_has_every_option_and_command():
    """`UPDATE_DOCS=1 pytest tests/unit/test_project.py` writes the table of options."""
    path = ROOT / "docs/reference.md"
    rows = ["| Group | Option | Meaning |", "|---|---|---|"]
    for option in OPTIONS.values():
        usage = f"{'/'.join(option.flags)} {option.metavar}".strip().replace("|", r"\|")
        rows.append(f"| {option.group} | `{usage}` | {describe(option)} |")
    text = path.read_text()
    updated = re.sub(r"\| Group \| Option.*?\n\n", lambda _: "\n".join(rows) + "\n\n", text, count=1, flags=re.DOTALL)
    if os.environ.get("UPDATE_DOCS"):
        path.write_text(text := updated)
    assert rows[-1] in text
    assert text == updated
    assert all(f"| `{name}" in text for name in COMMANDS)
