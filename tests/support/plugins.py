"""Backends that the tests install by entry point, as another package would."""

import re
from pathlib import Path

import psutil

_PAGE = (Path(__file__).parents[2] / "docs/backends.md").read_text("utf-8")
EXAMPLE, ENTRY_POINT = re.findall(r"```\w*\n(.*?)```", _PAGE, re.DOTALL)


def install(site, module, source, entry_point):
    """Lay a distribution out in the folder `site`, which is to be on the path."""
    (info := site / f"{module}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[jupyter_trainer.backends]\n{entry_point}\n")
    (site / f"{module}.py").write_text(source)


def install_example(site):
    install(site, "folders_backend", EXAMPLE, ENTRY_POINT.splitlines()[1].replace('"', ""))


def processes_under(folder):
    """Those that have a path in that folder in a variable of ours, as their working folder, or as an argument."""

    def is_there(facts):
        ours = [value for name, value in (facts["environ"] or {}).items() if name == "JUPYTER_TRAINER_INSTANCE"]
        is_runtime = "jupyter_trainer.runtime" in " ".join(facts["cmdline"] or ())
        texts = [*ours, *([facts["cwd"] or "", *facts["cmdline"]] if is_runtime else [])]
        return any(str(folder) in text for text in texts)

    return [each for each in psutil.process_iter(["environ", "cmdline", "cwd"]) if is_there(each.info)]
