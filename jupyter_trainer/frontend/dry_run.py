"""`--dry-run`: what would be sent and made."""

import os
from pathlib import Path

import humanize

from ..capture.environment import packages
from ..capture.files.sent_files import SentFiles
from ..client.submitting import package_checks
from ..client.submitting.submission import Submission
from .tables import table


def describe(submission: Submission) -> str:
    from ..backends import yaml_text

    sections, payload = ["Dry run: nothing was started."], submission.payload
    if payload:
        sizes = payload.sizes
        variables = [(name, type(payload.values[name]).__name__, humanize.naturalsize(sizes[name])) for name in sizes]
        sections.append(table(["VARIABLE", "TYPE", "SIZE"], variables) if variables else "No variables.")
    else:
        sections.append(f"Command: {submission.plan.command}")
    if submission.backend.layout.has_project:
        sections.append(f"The job runs in {submission.plan.working_dir}, and uses the files there.")
    else:
        sections += _sent(submission.sent_files)
    if submission.plan.requirements:
        sections.append(_packages(submission))
    manifests = submission.backend.render(submission.name)
    return "\n\n".join([*sections, yaml_text.dump(manifests)])


def _packages(submission: Submission) -> str:
    plan = submission.plan
    lines = [line for line in packages.without_marks(plan.requirements).splitlines() if "://" not in line]
    asked = f"Packages: {', '.join(lines) or 'only those below'}"
    return f"{asked}\n{package_checks.on_a_usual_machine(plan, submission.spec).text}" if plan.remote else asked


def _sent(sent_files: SentFiles) -> list[str]:
    sections = [f"The project's folder is {sent_files.root}."] if sent_files.root != sent_files.here else []
    sections += [
        _files("module", list(sent_files.modules), sent_files),
        _files(
            "file",
            sorted({*map(Path, filter(os.path.isfile, sent_files.files.values())), *sent_files.value_files}),
            sent_files,
        ),
    ]
    if sent_files.fetched:
        size = humanize.naturalsize(sum(path.stat().st_size for path in sent_files.fetched.values()))
        sections.append(f"Under code/: {len(sent_files.fetched)} files, {size}.")
    return sections


def _files(kind: str, paths: list[Path], sent: SentFiles, most: int = 30) -> str:
    rows = [
        (sent.name_of(path) if path.is_relative_to(sent.root) else str(path), path.stat().st_size) for path in paths
    ]
    if rows[most:]:
        rows[most:] = [(f"and {len(rows) - most} more", sum(size for _, size in rows[most:]))]
    sized = [(name, humanize.naturalsize(size)) for name, size in rows]
    return table([kind.upper(), "SIZE"], sized) if rows else f"No {kind}s of your own."
