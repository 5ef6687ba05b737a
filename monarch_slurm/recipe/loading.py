"""Makes a checked Recipe from a file or an object, and overrides. OmegaConf types and resolves."""

import os
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException, ValidationError

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.checks import check_recipe
from monarch_slurm.recipe.entry import Entry
from monarch_slurm.recipe.keys import KEYS, from_dict
from monarch_slurm.recipe.reading import Setting, read_file, read_override
from monarch_slurm.recipe.schema import Recipe

# References that refer to each other multiply, so that a few lines could take hours to resolve.
MAX_REFERENCES = 20
SITE_VARIABLE = "MONARCH_SLURM_SITE"

_DIR = ("run", "dir")
_SHELL_KEYS = ("slurm.setup", "slurm.node_setup", "run.hook")
_REFERENCE = re.compile(r"(?<!\\)\$\{(?!oc\.env:|python_stdlib:)")
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "some text"}


def load_recipe(source: str | os.PathLike[str] | Recipe, overrides: Sequence[str] = ()) -> Recipe:
    """Read a recipe and apply `key=value` overrides. Raises InputError for a bad key or value.

    Relative paths, but for those in `run.args`, become absolute, from the current directory.
    """
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides as a list: [{overrides!r}].")
    if isinstance(source, Recipe):
        settings = list(_settings_of(source))
    else:
        path = Path(source).expanduser()
        named = Setting(("run", "name"), _escape(path.stem), str(path))
        settings = [*_site_settings(), named, *read_file(path)]
    for override in overrides:
        settings += read_override(override)
    latest = {setting.path: setting for setting in settings}
    if latest.get(_DIR) is None or not latest[_DIR].value:  # so that ${run.dir} has a value
        latest[_DIR] = Setting(_DIR, "runs/${run.name}", "the default")
    recipe = _resolve(list(latest.values()))
    check_recipe(recipe)
    run, data = recipe.run, recipe.data
    mixture = {_absolute(name): share for name, share in data.mixture.items() if share is not None}
    directory = _absolute(run.dir or os.path.join("runs", run.name))
    return replace(
        recipe,
        run=replace(
            run,
            dir=directory,
            task=_entry(run.task),
            script=_entry(run.script),
            program=_entry(run.program),
            start_from=run.start_from and _absolute(run.start_from),
            after=[*map(_absolute, run.after)],
        ),
        data=replace(data, files=[_absolute(name) for name in data.files], mixture={**mixture}),
    )


def _site_settings() -> list[Setting]:
    """Those of the user's site file, which lie beneath every recipe file's."""
    if (named := os.environ.get(SITE_VARIABLE)) is not None:
        return read_file(Path(named).expanduser()) if named else []
    home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    usual = Path(home, "monarch-slurm/site.yaml").expanduser()
    return read_file(usual) if os.path.exists(usual) else []


def _entry(text: str | None) -> str | None:
    if not text or not (entry := Entry.parse(text)).is_file:
        return text or None
    return str(replace(entry, source=_absolute(entry.source)))


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _settings_of(recipe: Recipe) -> Iterator[Setting]:
    for key in KEYS.values():
        path, value = tuple(key.name.split(".")), key.of(recipe)
        if key.kind is dict:
            for name, entry in value.items():
                yield Setting((*path, name), _escape(entry), "the Recipe object")
        else:
            is_shell = key.name in _SHELL_KEYS  # escaped later, wherever it comes from
            yield Setting(path, value if is_shell else _escape(value), "the Recipe object")


def _escape(value: Any) -> Any:
    """Keep OmegaConf from reading `${...}` in a value."""
    if isinstance(value, list | tuple):
        return [_escape(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + r"\${", str(value))
    return value


def _resolve(settings: list[Setting]) -> Recipe:
    if not OmegaConf.has_resolver("python_stdlib"):
        OmegaConf.register_resolver("python_stdlib", lambda: sysconfig.get_path("stdlib"))
    config = OmegaConf.structured(Recipe)
    references = 0
    for setting in settings:
        value = setting.value
        if ".".join(setting.path) in _SHELL_KEYS:
            value = _escape(value)
        references += len(_REFERENCE.findall(str(value))) * (setting.place != "the default")
        if references > MAX_REFERENCES:
            raise InputError(
                f"{setting.place}: a recipe may hold at most {MAX_REFERENCES} references to keys."
            )
        for name in reversed(setting.path):
            value = {name: value}
        try:
            config = OmegaConf.unsafe_merge(config, value)  # a copy for each would be slow
        except OmegaConfBaseException as error:
            raise _refusal(setting, error) from None
    try:
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        name = str(error.full_key).partition("[")[0]
        culprit = next((s for s in settings if ".".join(s.path) == name), None)
        raise _refusal(culprit or Setting((name,), None, "the recipe"), error) from None
    return from_dict(values)


def _refusal(setting: Setting, error: OmegaConfBaseException) -> InputError:
    name = ".".join(setting.path)
    if isinstance(error, ValidationError) and name in KEYS:
        wanted = _KIND_NAMES.get(KEYS[name].kind, "a list of text")
        given = "empty" if setting.value is None else repr(setting.value)
        wanted += " or auto" if KEYS[name].auto else ""
        return InputError(f"{setting.place}: {name} must be {wanted}, not {given}.")
    if isinstance(error, ValidationError) and name.startswith("data.mixture."):
        return InputError(f"{setting.place}: {name} must be a number, not {setting.value!r}.")
    problem = str(error).splitlines()[0].rstrip(".")
    if isinstance(error, InterpolationResolutionError) or "${" in str(setting.value):
        problem += (
            ". ${section.key} is another key, ${oc.env:NAME} an environment variable, "
            r"and \${ a plain ${"
        )
    return InputError(f"{setting.place}: {name}: {problem}.")
