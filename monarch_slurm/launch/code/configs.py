"""Tells the configuration files that a launch freezes from data and results, which stay live."""

import fnmatch
import itertools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.report.digest import CACHE_FILE as DIGEST
from monarch_slurm.rundir import RunDir

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".args", ".jsonnet")
CONFIG_SUFFIXES_WITH_JSON = (*CONFIG_SUFFIXES, ".json", ".json5", ".jsonc")
MAX_JSON_FILES_IN_FOLDER = 100
MAX_FOLDERS = 200
"""How many folders are searched below a folder of configuration that the arguments name."""

_DATA = {".arrow", ".bin", ".ckpt", ".distcp", ".h5", ".mds", ".npy", ".npz", ".parquet", ".pt"}
_DATA |= {".pth", ".safetensors", ".tar"}
_TOKENIZERS = {"tokenizer.json", "vocab.json"}
"""The tokenizers library reads and writes these without Python's `open`."""
_CONFIG_OPTION = re.compile(r"(?i)conf|cfg|flagfile")
_CONFIG_NAME = re.compile(r"(?i)config|settings|params|(?<![a-z])(conf|cfg)s?(?![a-z])")
_JSON_NAME = re.compile(rb"(?i)(?<![\w.-])[\w.-]+\.json[5c]?\b")
_TRACKERS = {"lightning_logs", "mlruns", "wandb"}
_NOT_FILES = ("/dev/", "/proc/", "/sys/")
# `token` counts only at the end of a name, as `token_classification.yaml` is no secret.
_SECRET = re.compile(
    r"(?i)(?<![a-z])((secrets?|credentials?|password)(?![a-z])|token(\.|$))|\.(pem|key)$"
)
_PATH = re.compile(rb"(?<![\w./~+-])[\w./~+-]+\.[A-Za-z]\w*")


def configs_among(folder: Path, names: Collection[str]) -> list[Path]:
    """Returns those of a folder's files that are configuration, going by their names."""
    if _TRACKERS.intersection(folder.parts):
        return []
    suffixes = [_suffix(name) for name in names]
    # JSON beside weights or tokens describes them, and must change when they do.
    has_data = not (_DATA.isdisjoint(suffixes) and _TOKENIZERS.isdisjoint(names))
    is_data = has_data and ".py" not in suffixes
    is_data |= suffixes.count(".json") > MAX_JSON_FILES_IN_FOLDER
    wanted = CONFIG_SUFFIXES if is_data else CONFIG_SUFFIXES_WITH_JSON
    found = [name for name in sorted(names) if _suffix(name) in wanted and name[0] != "."]
    return [folder / name for name in found if name not in _TOKENIZERS]


def may_be_output(path: Path, root: Path) -> bool:
    """True for JSON, the usual format of state and results, unless it is named like settings."""
    is_json = _suffix(path.name) not in CONFIG_SUFFIXES
    return is_json and not _CONFIG_NAME.search(os.path.relpath(path, root))


def json_names_in(content: bytes) -> set[str]:
    """Returns the base names of the JSON files that some code or configuration mentions."""
    has_any = b".json" in content.lower()
    return set(map(os.fsdecode, _JSON_NAME.findall(content))) if has_any else set()


def named_files(recipe: Recipe) -> Iterator[Path]:
    """Yields the configuration that `run.args` and the task's options name, by absolute path."""
    options = [f"{name}={value}" for name, value in recipe.task.items() if value]
    for before, argument in itertools.pairwise(["", *recipe.run.args, *options]):
        option, _, value = argument.partition("=") if "=" in argument else (before, "", argument)
        is_config = bool(_CONFIG_OPTION.search(option)) and (option != before or before[:1] == "-")
        for word in dict.fromkeys([argument, value, *value.split(",")]):
            path = Path(os.path.abspath(os.path.expanduser(word.removeprefix("@"))))
            is_by_name = _suffix(word) in (*CONFIG_SUFFIXES_WITH_JSON, ".py") or word[:1] == "@"
            if os.path.isfile(path) and (is_config or is_by_name) and path.name not in _TOKENIZERS:
                yield path
            elif word and is_config and os.path.isdir(path):
                for folder, below, names in itertools.islice(os.walk(path), MAX_FOLDERS):
                    below[:] = sorted(name for name in below if not name.startswith("."))
                    yield from configs_among(Path(folder), names)


def mentioned_files(path: Path, content: bytes) -> Iterator[Path]:
    """Yields the files that a configuration file includes, such as its `base: ../common.yaml`."""
    for word in dict.fromkeys(map(os.fsdecode, _PATH.findall(content))):
        if _suffix(word) == _suffix(path.name) or _suffix(word) in CONFIG_SUFFIXES:
            for base in (path.parent, Path.cwd()):
                found = Path(os.path.abspath(base / os.path.expanduser(word)))
                yield from [found] if os.path.isfile(found) else []


def is_secret(path: Path) -> bool:
    """Credentials are replaced while a run lasts, and belong in no run directory."""
    return bool(_SECRET.search(path.name))


def is_wanted_live(path: Path, recipe: Recipe) -> bool:
    """Whether `run.live_files` names the file, or a folder above it."""
    for entry in map(os.path.expanduser, recipe.run.live_files):
        for pattern in {os.path.abspath(entry), os.path.realpath(entry)}:
            places = map(str, (path, *path.parents))
            if any(place == pattern or fnmatch.fnmatchcase(place, pattern) for place in places):
                return True
    return False


def is_written_by_the_system(path: Path, recipe: Recipe) -> bool:
    """True for the kernel's files, and for those that this run's controller writes."""
    rundir = RunDir(os.path.realpath(os.path.expanduser(recipe.run.dir or "")))
    ours = {*vars(rundir).values(), rundir.path / DIGEST} - {rundir.path}
    is_ours = os.path.isdir(rundir.journal) and not ours.isdisjoint([path, *path.parents])
    return is_ours or str(path).startswith(_NOT_FILES)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
