"""Where defaults come from: config files, their profiles, and this kernel's own."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jupyter_core.paths import jupyter_config_dir

from ..errors import OptionError, did_you_mean
from . import values
from .spec import JobSpec, all_options
from .textfile import read_text

FILE_NAME = "jupyter_trainer.toml"

kernel_defaults: dict[str, Any] = {}
"""What `%train config` has set."""


@dataclass(frozen=True)
class Layer:
    source: str
    options: dict[str, Any]


def notebook_folder() -> Path:
    """Jupyter's server tells a kernel its notebook's path; elsewhere the working folder stands in."""
    notebook = Path(os.environ.get("JPY_SESSION_NAME", ""))
    return notebook.parent if notebook.is_absolute() and notebook.parent.is_dir() else Path.cwd()


def config_files() -> list[Path]:
    return list(dict.fromkeys([Path(jupyter_config_dir()) / FILE_NAME, notebook_folder() / FILE_NAME]))


class Files:
    """The config files as they are now. A cell reads them once, however often it asks."""

    def __init__(self) -> None:
        self._files = [_read_file(path) for path in config_files() if path.exists()]

    def layers(self, given: dict[str, Any]) -> list[Layer]:
        """List everything that sets an option, weakest first, ending with `given`."""
        strongest = [Layer("%train config", kernel_defaults), Layer("the line", given)]
        profile = merge([top for top, _ in self._files] + strongest).get("profile")
        known = [name for _, profiles in self._files for name in profiles]
        if profile and profile not in known:
            places = " or ".join(map(str, config_files()))
            advice = did_you_mean(profile, known) or f" Add [profiles.{profile}] to {places}."
            raise OptionError(f'There is no profile "{profile}".{advice}')
        in_files = [layer for top, profiles in self._files for layer in (top, profiles.get(profile or "")) if layer]
        return in_files + strongest

    def profile(self, name: str | None) -> list[Layer]:
        """List the layers of that profile alone, if one is named."""
        ours = [profiles.get(name or "") for _, profiles in self._files]
        return [layer for layer in self.layers({"profile": name}) if layer in ours] if name else []

    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        """Add the defaults to the `given` options."""
        return merge(self.layers(given))


def merge(stack: list[Layer]) -> dict[str, Any]:
    """Combine the layers. A stronger one replaces a value or a list, and adds to a table of `K=V`."""
    merged: dict[str, Any] = {}
    for layer in stack:
        for name, value in layer.options.items():
            merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
        # These two contradict each other, so the stronger one wins.
        for chosen, other in (("outputs", "no_return"), ("no_return", "outputs")):
            if layer.options.get(chosen) and other not in layer.options:
                merged.pop(other, None)
    return merged


def resolve(given: dict[str, Any]) -> JobSpec:
    return JobSpec.of(Files().options(given))


def _read_file(path: Path) -> tuple[Layer, dict[str, Layer]]:
    try:
        table = tomllib.loads(read_text(path), parse_float=values.SpeltNumber)
    except tomllib.TOMLDecodeError as error:
        raise OptionError(
            f"{path} is not valid TOML: {error}. Write key = \"text\", with 'single quotes' around backslashes."
        ) from None
    profiles = table.pop("profiles", {})
    if not isinstance(profiles, dict) or not all(isinstance(profile, dict) for profile in profiles.values()):
        raise OptionError(f"{path}: each profile needs a table of its own, such as [profiles.gpu].")
    named = {name: _layer(keys, path, f"{path} [profiles.{name}]") for name, keys in profiles.items()}
    if nested := next((layer for layer in named.values() if "profile" in layer.options), None):
        raise OptionError(f"{nested.source}: a profile cannot choose another. Move `profile` to the top of the file.")
    return _layer(table, path, str(path)), named


def _layer(table: dict[str, Any], path: Path, source: str) -> Layer:
    by_key = {flag[2:]: option for option in all_options().values() for flag in option.flags if flag.startswith("--")}
    options: dict[str, Any] = {}
    for key, value in table.items():
        option = by_key.get(key.replace("_", "-"))
        if option is None:
            advice = (
                did_you_mean(key.lower(), [*by_key, "profiles"])
                or " Keys are the option names, without dashes in front."
            )
            raise OptionError(f'{source}: unknown key "{key}".{advice}')
        if option.name == "profile" and isinstance(value, dict):
            raise OptionError(f"{source}: write [profiles.NAME], with an s.")
        if option.name in options:
            raise OptionError(f'{source}: "{key}" sets {option.flag} a second time. Keep one of the two.')
        if isinstance(value, dict) and isinstance(option.default, dict):
            if any(isinstance(item, (dict, list)) for item in value.values()):
                raise OptionError(f'{source}: the values of "{key}" must be text. Put quotes around a key with dots.')
            value = [f"{name}={_as_written(item)}" for name, item in value.items()]
        parsed = option.parse(value if isinstance(value, list) and option.is_repeatable else [value], source)
        options[option.name] = str(path.parent / os.path.expanduser(parsed)) if option.read is values.path else parsed
    return Layer(source, options)


def _as_written(value: Any) -> str:
    if isinstance(value, values.SpeltNumber):
        return value.spelling
    return str(value).lower() if isinstance(value, bool) else str(value)
