"""`--dry-run`: what would be sent and made."""

from pathlib import Path

import humanize

from ..capture import files
from ..capture.payload import Payload
from ..client.submission import Submission
from .tables import table


def describe(submission: Submission, payload: Payload | None, command: str | None = None) -> str:
    import yaml

    sections = ["Dry run: nothing was started."]
    if payload:
        root, sizes = Path.cwd(), payload.packer.sizes()
        variables = [
            (name, type(payload.namespace[name]).__name__, humanize.naturalsize(sizes[name]))
            for name in sizes
        ]
        named = files.named_files(payload.needs.literals | payload.packer.texts, root)
        included = [path for each in submission.spec.include for path in files.files_in(root / each)]
        sections += [
            table(["VARIABLE", "TYPE", "SIZE"], variables) if variables else "No variables.",
            _files("module", files.local_modules(payload, root), root),
            _files("file", list(dict.fromkeys(named + included)), root),
        ]
    if command:
        sections.append(f"Command: {command}")
    if submission.plan.requirements:
        packages = [line for line in submission.plan.requirements.splitlines() if "://" not in line]
        sections.append(f"Packages: {', '.join(packages)}")
    manifests = submission.backend.render(submission.name)
    return "\n\n".join(
        [*sections, yaml.safe_dump_all(manifests, sort_keys=False, allow_unicode=True, explicit_start=True)]
    )


def _files(kind: str, paths: list[Path], root: Path, most: int = 30) -> str:
    rows = [
        (str(path.relative_to(root) if path.is_relative_to(root) else path), path.stat().st_size)
        for path in paths
    ]
    if rows[most:]:
        rows[most:] = [(f"and {len(rows) - most} more", sum(size for _, size in rows[most:]))]
    sized = [(name, humanize.naturalsize(size)) for name, size in rows]
    return table([kind.upper(), "SIZE"], sized) if rows else f"No {kind}s from beside the notebook."
