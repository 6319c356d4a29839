"""The commands for pipelines."""

from pathlib import Path

from ... import console
from ...errors import OptionError, TrainerError
from ...runtime.layout import write_atomically
from .table import Call, command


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
