"""The commands for pipelines."""

from dataclasses import replace
from pathlib import Path

from ... import console
from ...errors import OptionError, TrainerError
from ...options import values
from ...options.spec import OPTIONS, names_in
from ...runtime.folder.layout import write_atomically
from .dispatch import Call, command


@command(
    "export",
    "job",
    "format",
    "output",
    "param",
    options=names_in("Where", "Size", "Software", "Placement") - {"name"} | {"data"},
)
def _export(call: Call) -> None:
    """Write a job's cell or command as something that runs without the notebook."""
    from ...pipelines.exports import FORMATS
    from ...pipelines.script import Script

    job, write = call.job(), FORMATS[call.value("--format", values.one_of(*FORMATS))]
    if job.folder.spec.session:
        raise TrainerError(
            f"Job {job.name} ran on the variables of session {job.folder.spec.session}, which it does not store. "
            "Run the cell with --session none, and export that job."
        )
    # A backend's own options, such as --host, mean nothing to an export.
    changes = {name: value for name, value in call.options.items() if name in OPTIONS}
    spec, target = replace(job.folder.spec, **changes), Path(call.value("--output", str)).expanduser()
    parameters = [name for word in call.arguments.param for name in call.expand(word).split(",")]
    text = write(Script(job.folder, spec, parameters), spec)
    try:
        write_atomically(target, text.encode())
    except OSError as error:
        raise TrainerError(f"{target} cannot be written: {error.strerror}. Give -o another path.") from None
    secrets = f" It takes {', '.join(spec.secret_env)} from its environment, or a pod from the Secret trainer-env."
    console.answer(f"Wrote {target}.{secrets if spec.secret_env else ''}")


@command("patch-pipeline", "file", "output", options=frozenset({"runtime_class"}))
def _patch_pipeline(call: Call) -> None:
    """Give the GPU steps of a compiled Argo pipeline a runtime class."""
    from ...pipelines.argo import with_runtime_class

    source, target = (Path(call.value(flag, str)).expanduser() for flag in ("--file", "--output"))
    runtime_class = call.options.get("runtime_class", "nvidia")
    if runtime_class == "none":
        raise OptionError("patch-pipeline adds a runtime class, so --runtime-class needs the name of one.")
    try:
        data = source.read_bytes()
        encoding = (
            "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig" if data[:1] == b"\xef" else "utf-8"
        )
        patched = with_runtime_class(data.decode(encoding), runtime_class)
        write_atomically(target, patched.text.encode(encoding))
    except OSError as error:
        raise TrainerError(f"{source} cannot be patched into {target}: {error.strerror}. Check both paths.") from None
    except UnicodeDecodeError:
        raise TrainerError(f"{source} is not text. If it is an archive, unpack it and give the YAML.") from None
    except TrainerError as error:
        raise TrainerError(f"{source} {error}") from None
    lines = [f"{name} now has the runtime class {runtime_class}." for name in patched.changed]
    lines += [f"{name} keeps its runtime class {kept}." for name, kept in patched.kept.items()]
    console.answer("\n".join([*(lines or ["No step asks for a GPU."]), f"Wrote {target}."]))
