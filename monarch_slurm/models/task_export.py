"""Exports a task's model by running the task's own code, for the tasks that need that.

Those are the tasks that define `export`, and those whose model is one of transformers or peft. The
workers leave a mark in the run directory for them, so that the export of any other task imports
none of its code, and never holds its whole model.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from monarch_slurm import compat_transformers
from monarch_slurm.checkpoint import storage
from monarch_slurm.checkpoint.staging import Tensors
from monarch_slurm.errors import InputError
from monarch_slurm.parallel.buffers import buffers_of
from monarch_slurm.parallel.parallelize import allocate
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.dataloader import seed_randomness
from monarch_slurm.train.task import Task, defines_export, make_task


def record_how_to_export(task: Task, model: nn.Module) -> None:
    """Mark the run directory if the export needs the task's code, and otherwise remove the mark."""
    mark = RunDir(task.recipe.run.dir or "").exported_by_task
    if defines_export(task) or _is_a(model, "PreTrainedModel") or _is_a(model, "PeftModel"):
        mark.parent.mkdir(exist_ok=True)
        mark.touch()
    elif mark.exists():
        mark.unlink(missing_ok=True)


def _is_a(model: nn.Module, class_name: str) -> bool:
    """Test for a class of transformers or peft, without importing either."""
    return any(
        kind.__name__ == class_name and kind.__module__.startswith(("transformers.", "peft."))
        for kind in type(model).__mro__
    )


def export_by_task(
    recipe: Recipe, checkpoint: Path, folder: Path, dtype: torch.dtype, adapter: bool
) -> bool:
    """Have the task's code write the export. Return False if the task has no way to do that."""
    with _blaming_the_task(recipe):
        task = make_task(recipe)
        seed_randomness(recipe.run.seed, "model")
        model: Any = task.model()
        allocate(model, torch.device("cpu"))
        _convert_parameters(model, torch.float32)
        _load(model, dict(task.state(model)), checkpoint)
        model.eval()
        with torch.no_grad():
            if defines_export(task) and not adapter:
                _convert_parameters(model, dtype)
                task.export(model, folder)
                if not any(folder.iterdir()):
                    raise InputError("run.task: export() wrote nothing into the folder it got.")
            elif adapter or _is_a(model, "PreTrainedModel") or _is_a(model, "PeftModel"):
                _save_pretrained(model, folder, dtype, adapter=adapter)
                if save := getattr(getattr(task, "tokenizer", None), "save_pretrained", None):
                    save(folder)
            else:
                return False
    for file in folder.rglob("*.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)  # safetensors writes its files as 0600
    return True


@contextlib.contextmanager
def _blaming_the_task(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            f"The export ran the code of {recipe.run.task}. Mend that code and add --new-code, or "
            "add --no-code to write the weights alone."
        )
        raise


def _convert_parameters(model: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `Module.to`, this does not round buffers such as the rotary table."""
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)


def _load(model: nn.Module, extras: dict[str, Tensor], checkpoint: Path) -> None:
    """Fill the model and the task's own tensors."""
    saved = storage.saved_shapes(checkpoint)
    weights = model.named_parameters(remove_duplicate=False)
    wanted: Tensors = {("model", name): weight for name, weight in weights}
    for path, look_up in buffers_of(model, with_non_persistent=True):
        if path[0] == "model":
            wanted[path] = look_up()
    ours = {key: shape for key, shape in saved.items() if key.startswith("model.")}
    if problem := storage.find_mismatch(wanted, ours):
        raise InputError(f"{checkpoint} does not fit the task's model: {problem}.")
    others: Tensors = {("task", name): tensor for name, tensor in extras.items()}
    others |= {
        path: look_up()
        for path, look_up in buffers_of(model, with_non_persistent=True)
        if path[0] != "model"
    }
    # DiLoCo keeps these for each replica. A non-persistent buffer may not have been saved at all.
    prefix = ("replicas", "0") if any(key.startswith("replicas.0.") for key in saved) else ()
    for path, tensor in others.items():
        if path[0] == "task" or ".".join((*prefix, *path)) in saved:
            wanted[(*prefix, *path)] = tensor
    storage.load(wanted, checkpoint)


def _save_pretrained(model: Any, folder: Path, dtype: torch.dtype, *, adapter: bool) -> None:
    if adapter:
        if not _is_a(model, "PeftModel"):
            raise InputError("--adapter needs a task whose model is a PeftModel. Leave it out.")
    elif _is_a(model, "PeftModel") and not model.active_peft_config.is_prompt_learning:
        model = model.merge_and_unload()
    elif hasattr(model, "peft_config") and not _is_a(model, "PeftModel"):
        _merge_injected_adapters(model)
    _convert_parameters(model, dtype)
    model.save_pretrained(folder)


def _merge_injected_adapters(model: Any) -> None:
    """Merge adapters that were added in place, as by `inject_adapter_in_model` or `add_adapter`."""
    for name, module in reversed(list(model.named_modules())):
        if _is_a(module, "BaseTunerLayer"):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
        elif _is_a(module, "ModulesToSaveWrapper"):
            model.set_submodule(name, module.modules_to_save[module.active_adapters[0]])
    compat_transformers.forget_adapters(model)
