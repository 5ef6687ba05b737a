"""Builds the commands that start an agent in a container, and finds the folders to bind into it."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.recipe.entry_point import EntryPoint
from monarch_slurm.recipe.schema import Recipe, SlurmSection
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.container_main import FALLBACK_HOME, PACKAGE_HOME, enter, fallback_mounts

_PACKAGE = Path(__file__).resolve().parent.parent
# These are bound by hand, as Apptainer's --rocm would also override the image's ROCm libraries.
_DEVICES = ("/dev/kfd", "/dev/dri", "/dev/infiniband")
_ENTER = (
    f"import sys; sys.path.insert(0, {PACKAGE_HOME!r}); "
    f"from {enter.__module__} import {enter.__name__} as main; main(*sys.argv[1:])"
)
# Binding one of these would hide the image's own folder.
_SYSTEM = {"/", "/bin", "/etc", "/lib", "/lib64", "/opt", "/usr", "/usr/local", "/var"}


def image_file(slurm: SlurmSection) -> Path | None:
    """Returns the path of `slurm.container`, or None if that is a name in a registry."""
    name = slurm.container or ""
    if "://" in name or not name:
        return None
    is_path = name.startswith(("/", ".", "~")) or name.endswith((".sif", ".simg", ".sqsh"))
    path = Path(os.path.abspath(os.path.expanduser(name)))
    return path if is_path or os.path.exists(path) else None


def uses_pyxis(slurm: SlurmSection) -> bool:
    """Whether srun's Pyxis plugin is to start the container, and not Apptainer or Singularity."""
    if not slurm.container or slurm.container_runtime != "auto":
        return bool(slurm.container) and slurm.container_runtime == "pyxis"
    if slurm.container.endswith(".sif") or _runtime(slurm, os.environ):
        return False
    try:
        return "--container-image" in commands.call(["srun", "--help"])
    except SlurmError:
        return False


def entry_command(slurm: SlurmSection, address: str, agent: Sequence[str]) -> list[str]:
    """Returns the command to run in the container. `agent` holds the interpreter's arguments."""
    python = slurm.python or "python3"
    return [python, "-c", _ENTER, address, python, *agent]


def apptainer_command(
    slurm: SlurmSection, paths: Sequence[str], environment: Mapping[str, str]
) -> list[str]:
    """Returns the Apptainer or Singularity command, up to and including the image."""
    runtime = _runtime(slurm, environment)
    if runtime is None:
        wanted = slurm.container_runtime.replace("auto", "apptainer or singularity")
        raise InputError(
            f"slurm.container is set, but {wanted} is not on PATH. Load its module in "
            "slurm.setup, or set slurm.container_runtime."
        )
    binds = [word for mount in _mounts(paths) for word in ("--bind", mount)]
    return [runtime, "exec", *binds, "--pwd", os.getcwd(), *slurm.container_args, _image(slurm)]


def pyxis_options(slurm: SlurmSection, paths: Sequence[str]) -> list[str]:
    """Returns srun's options, with all mounts in one list, since Pyxis may read only one."""
    mounts, rest = _mounts([*paths, *_DEVICES]), []
    words = iter(slurm.container_args)
    for word in words:
        name, _, value = word.partition("=")
        if name == "--container-mounts":
            mounts.append(value or next(words, ""))
        else:
            rest.append(word)
    return [
        f"--container-image={_image(slurm)}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={os.getcwd()}",
        *rest,
    ]


def needed_paths(recipe: Recipe, *more: str | None) -> list[str]:
    """Returns the existing paths to bind, without nested ones. Each keeps its path in the image."""
    named = [os.getcwd(), recipe.run.dir, *_inputs(recipe), *more]
    found = {os.path.abspath(path) for path in named if path and os.path.exists(path)}
    found |= {os.path.realpath(path) for path in found}  # a link is of no use without its target
    found -= _SYSTEM
    paths = sorted(path for path in found if found.isdisjoint(map(str, Path(path).parents)))
    for path in [*paths, str(_PACKAGE), recipe.run.dir or ""]:
        if re.search("[,:]", path):
            raise InputError(
                f"slurm.container: {path} cannot be bound, as runtimes split paths at commas and "
                "colons. Rename it."
            )
    return paths


def _inputs(recipe: Recipe) -> Iterator[str | None]:
    run, data = recipe.run, recipe.data
    later = [source for phase in recipe.phases.values() for source in phase.mixture]
    for pattern in [*data.files, *data.mixture, *later, *data.validation_files]:
        fixed = re.split(r"[*?\[]", pattern)[0]
        yield fixed if fixed == pattern and os.path.isdir(fixed) else os.path.dirname(fixed)
        yield os.path.dirname(os.path.realpath(pattern)) if os.path.isfile(pattern) else None
    for entry in map(EntryPoint.parse, run.own_code.values()):
        yield os.path.dirname(entry.source) if entry.is_file else None
    yield from (run.start_from, recipe.model.source, data.tokenizer, data.chat_template)
    yield from (recipe.env.get("PYTHONPATH") or "").split(":")
    python = Path(recipe.slurm.python or "")
    if python.is_absolute() and (python.parent.parent / "pyvenv.cfg").exists():
        yield str(python.parent.parent)


def _mounts(paths: Sequence[str]) -> list[str]:
    own = f"{_PACKAGE}:{PACKAGE_HOME}/{_PACKAGE.name}"
    same = [f"{path}:{path}" for path in paths if os.path.exists(path)]
    return [*same, *fallback_mounts(FALLBACK_HOME), own]


def _image(slurm: SlurmSection) -> str:
    return str(image_file(slurm) or slurm.container)


def _runtime(slurm: SlurmSection, environment: Mapping[str, str]) -> str | None:
    is_auto = slurm.container_runtime == "auto"
    names = ["apptainer", "singularity"] if is_auto else [slurm.container_runtime]
    found = (shutil.which(name, path=environment.get("PATH")) for name in names)
    return next(filter(None, found), None)
