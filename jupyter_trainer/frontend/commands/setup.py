"""The commands about defaults and backends."""

import json
from dataclasses import replace

from ... import backends, console
from ...backends.base import Finding
from ...client.submitting import package_checks, trial
from ...errors import OptionError, TrainerError
from ...jobs.diagnostics import catching_faults
from ...jobs.summaries import HIDDEN
from ...options import config
from ...options.spec import OPTIONS, JobSpec, all_options, names_in
from .. import tables
from .dispatch import Call, command


@command("config", "json", "reset", options=frozenset(OPTIONS))
def _config(call: Call) -> None:
    """Show the defaults, or set some for this kernel."""
    if call.options.keys() - {"profile"} and not console.shell():
        places = " or ".join(map(str, config.config_files()))
        raise OptionError(f"A shell has no kernel to keep defaults for. Write them in {places}.")
    if call.arguments.reset:
        config.kernel_defaults.clear()
    if call.options:
        backends.backend_class(config.resolve(call.options).backend)
        stack = [config.Layer("", config.kernel_defaults), config.Layer("", call.options)]
        config.kernel_defaults = config.merge(stack)
    layers = config.Files().layers({})
    merged = {"backend": JobSpec().backend} | config.merge(layers)
    merged |= {"notify": HIDDEN} if merged.get("notify") else {}
    sources = {name: layer.source for layer in layers for name in layer.options}
    rows = [
        (all_options()[name].flag, json.dumps(value, ensure_ascii=False).strip('"'), sources.get(name, "default"))
        for name, value in merged.items()
    ]
    facts = {all_options()[name].flag[2:]: value for name, value in merged.items()}
    call.answer(facts, lambda: tables.table(["OPTION", "VALUE", "FROM"], rows))


@command("data", "verb", "json")
def _data(call: Call) -> None:
    """Show the volumes that --data can mount."""
    spec = config.resolve(call.options)
    rows = backends.backend_for(spec).volumes()
    listing = tables.table([key.upper() for row in rows[:1] for key in row], [list(row.values()) for row in rows])
    call.answer(rows, lambda: listing or f"The {spec.backend} backend has no volumes here. -b chooses another.")


@command("doctor", "json", "run", options=frozenset(OPTIONS) - names_in("Variables", "Watching"))
def _doctor(call: Call) -> None:
    """Check each backend, and say how to mend it."""
    spec = config.resolve(call.options)
    rows = []
    everywhere = [name for name in backends.names() if name in backends.distinct_names() or name == spec.backend]
    for name in [spec.backend] if call.chosen_backend() else everywhere:
        try:
            with catching_faults():
                findings = backends.backend_for(replace(spec, backend=name)).check()
        except TrainerError as error:
            findings = [Finding("cannot be used", str(error))]
        if name == spec.backend and not any(each.remedy for each in findings):
            findings += package_checks.run(spec)
        if name == spec.backend and (call.arguments.run or call.options.get("gpus")):
            findings += [] if any(each.remedy for each in findings) else trial.run(spec)
        rows += [
            {"backend": name, "ok": not each.remedy, "finding": each.text, "remedy": each.remedy} for each in findings
        ]
    lines = [
        (row["backend"], "ok" if row["ok"] else "FAULT", f"{row['finding']}\n{row['remedy']}".strip()) for row in rows
    ]
    call.answer(rows, lambda: tables.table(["BACKEND", "STATE", "FINDING"], lines))
    if any(row["backend"] == spec.backend and not row["ok"] for row in rows):
        raise TrainerError(f"Jobs would go to the {spec.backend} backend, which has a fault. Mend it as shown above.")
