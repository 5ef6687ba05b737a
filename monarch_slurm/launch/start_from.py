"""`run.start_from`: gives a new run a checkpoint of another run as its first."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from monarch_slurm.checkpoint import catalog
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Manifest
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.models.hf_architecture import tensor_shapes
from monarch_slurm.recipe.keys import KEYS
from monarch_slurm.recipe.schema import ModelSection, Phase, Recipe
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, is_disk_full

_BORROWED = 0
"""The generation number in a borrowed checkpoint's name. A run's own generations start at 1."""
_SHAPE_KEYS = "name dim layers heads head_dim kv_heads ffn_dim vocab_size tie_embeddings"


@dataclass(frozen=True)
class StartCheckpoint:
    """The checkpoint that `run.start_from` names, and the recipe of the run that saved it."""

    path: Path
    manifest: Manifest
    parent: StoredRecipe

    @classmethod
    def wanted_by(
        cls, recipe: Recipe, rundir: RunDir, run_state: RunState
    ) -> "StartCheckpoint | None":
        """Find the checkpoint. None if the key is unset, it is installed, or the run has saved."""
        named, held = recipe.run.start_from, catalog.list_checkpoints(rundir)
        if not named or run_state.save_seconds or any(c.generation != _BORROWED for c in held):
            return None
        if held and StoredRecipe.read(rundir).recipe.run.start_from == named:
            return None
        if kept := [checkpoint for checkpoint in held if checkpoint.is_milestone]:
            raise InputError(
                f"run.start_from: another start would replace the milestone {kept[0].path}. Choose "
                "another run.dir, or release it with `monarch-slurm checkpoint keep --undo`."
            )
        path = _checkpoint_at(Path(named))
        parent = RunDir(path.parent.parent)
        if parent.path == rundir.path.resolve():
            raise InputError(f"run.start_from names the run itself, {rundir}. Choose another run.")
        if not parent.recipe.exists():
            raise InputError(
                f"run.start_from: {path} is not in its run directory, whose recipe.json says what "
                "it holds. Name it there."
            )
        try:
            start = cls(path, Manifest.read(path), StoredRecipe.read(parent))
        except CheckpointError as error:
            raise _damaged(path, error) from None
        if (
            not (recipe.run.runs_user_code or recipe.train.epochs)
            and start.step > recipe.train.steps
        ):
            raise InputError(
                f"train.steps is {recipe.train.steps}, but run.start_from has already reached step "
                f"{start.step}. Raise it."
            )
        return start

    @property
    def step(self) -> int:
        return self.manifest.position.step

    def check(self, stored: StoredRecipe) -> None:
        """Raise InputError if the checkpoint is damaged, or does not fit this recipe."""
        if misfits := list(self._misfits(stored)):
            raise InputError(
                f"run.start_from: {self.path} does not fit: {'; '.join(misfits)}. "
                "Make the recipe agree with that run's."
            )
        try:
            catalog.verify(self.path)
        except CheckpointError as error:
            raise _damaged(self.path, error) from None

    def reads_other_samples(self, stored: StoredRecipe) -> bool:
        """True if a sample's number means something else to this recipe than to the parent's."""
        ours, theirs = (
            (recipe.run.seed, recipe.model.seq_len, recipe.data.pack, recipe.data.held_out_fraction)
            for recipe in (stored.recipe, self.parent.recipe)
        )
        parent_corpus = self.parent.corpus.comparable_to(stored.corpus)
        return ours != theirs or stored.corpus.fingerprint != parent_corpus.fingerprint

    def notes(self, stored: StoredRecipe) -> Iterator[str]:
        """Say where the run starts, and point out likely unintended differences from its parent."""
        position = self.manifest.position
        yield f"the run goes on after step {position.step}, from {self.path}."
        if self.reads_other_samples(stored):
            yield (
                "the data or the seed is not that run's. "
                f"It is read from sample {position.samples} on all the same."
            )

        for step, phase in self.parent.recipe.phases.items():
            lasts = phase.global_batch or phase.mixture
            if lasts and step <= position.step and step not in stored.recipe.phases:
                yield f"that run had a phase from step {step} on, which this recipe lacks."
        for step, phase in stored.recipe.phases.items():
            theirs = self.parent.recipe.phases.get(step, Phase())
            if step <= position.step and phase.skip_samples not in (None, theirs.skip_samples):
                yield (
                    f"the samples of phases.{step}.skip_samples will never be skipped: the first "
                    f"step to train is {position.step + 1}."
                )

    def install(self, rundir: RunDir) -> None:
        """Link or copy the checkpoint into the run directory, and commit it there."""
        # The time that the other run spent is no part of this one's goodput.
        position = replace(self.manifest.position, training_seconds=0.0)
        own = Checkpoint.at(rundir, position.step, _BORROWED)
        gathered = rundir.checkpoints / "borrowing"
        for left_over in (gathered, own.partial):
            shutil.rmtree(left_over, ignore_errors=True)
        gathered.mkdir()
        try:
            for file in self.manifest.files:
                _link_or_copy(self.path / file.name, gathered / file.name)
        except OSError as error:
            shutil.rmtree(gathered, ignore_errors=True)
            if is_disk_full(error):
                raise
            raise InputError(
                f"run.start_from: cannot take {self.path}: {error.strerror}. "
                "If its run has just pruned it, start again."
            ) from None
        Manifest(position, self.manifest.files).write(gathered)
        for former in catalog.list_checkpoints(rundir):  # from an earlier run.start_from
            catalog.remove(former)
        os.rename(gathered, own.partial)
        own.publish()
        catalog.show_progress_at(rundir, position)

    def _misfits(self, stored: StoredRecipe) -> Iterator[str]:
        ours, theirs = stored.recipe, self.parent.recipe
        our_kind, their_kind = (
            next(iter(recipe.run.own_code), "the built-in model") for recipe in (ours, theirs)
        )
        if our_kind != their_kind:
            yield f"it was saved by {their_kind}, and this run has {our_kind}"
            return
        yield from optimizer_misfits(ours, theirs)
        if ours.is_diloco == theirs.is_diloco and ours.run.task and ours.slurm.shares_our_python:
            from monarch_slurm.train.task import misfit_of_task

            yield from filter(None, [misfit_of_task(ours, self.path)])
        yield from model_misfits(stored, self.parent)


def optimizer_misfits(ours: Recipe, theirs: Recipe) -> Iterator[str]:
    """Describe the differences that keep one run from loading the other's optimizer state."""
    if not ours.run.runs_user_code and ours.optimizer.name != theirs.optimizer.name:
        yield f"optimizer.name is {theirs.optimizer.name} there and {ours.optimizer.name} here"
    if ours.is_diloco != theirs.is_diloco:
        yield "parallel.strategy cannot change to or from diloco"


def model_misfits(ours: StoredRecipe, theirs: StoredRecipe) -> Iterator[str]:
    """Describe the differences in shape and tokenizer between two runs of the built-in model."""
    if ours.recipe.run.own_code or theirs.recipe.run.own_code:
        return
    for key in (KEYS[f"model.{name}"] for name in _SHAPE_KEYS.split()):
        if (here := key.of(ours.recipe)) != (there := key.of(theirs.recipe)):
            yield f"{key.name} is {there} there and {here} here"
    if ours.recipe.model.hf_config and theirs.recipe.model.hf_config:
        yield from _architecture_misfits(ours.recipe.model, theirs.recipe.model)
    for key in (KEYS[f"lora.{name}"] for name in ("rank", "alpha", "targets")):
        if (here := key.of(ours.recipe)) != (there := key.of(theirs.recipe)):
            yield f"{key.name} is {there} there and {here} here"
    if ours.base and theirs.base and ours.base.digests != theirs.base.digests:
        yield f"model.init_from is not the frozen base of that run, {theirs.base.folder}"
    if len({ours.corpus.tokenizer, theirs.corpus.tokenizer} - {None}) > 1:
        formats = {ours.recipe.data.format, theirs.recipe.data.format}
        others = ", its chat template or data.format" if "chat" in formats else ""
        yield f"data.tokenizer{others} is another"


def _architecture_misfits(ours: ModelSection, theirs: ModelSection) -> Iterator[str]:
    """Name the first difference between two models of transformers that a checkpoint shows."""
    here, there = ((each.hf_config or {})["model_type"] for each in (ours, theirs))
    if here != there:
        yield f"the model type is {there} there and {here} here"
        return
    if theirs.code_dir:  # Only the code of this run's model may run, as the user asked for that.
        if not ours.code_dir:
            yield "model.trust_remote_code is true there and false here"
        return
    here, there = tensor_shapes(ours), tensor_shapes(theirs)
    if differing := sorted(name for name in here | there if here.get(name) != there.get(name)):
        name = differing[0]
        yield f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} here"


def _checkpoint_at(named: Path) -> Path:
    path = named.resolve()
    if catalog.is_checkpoint(path):
        return path
    rundir = RunDir(path.parent if path == RunDir(path.parent).checkpoints else path)
    if checkpoints := catalog.list_checkpoints(rundir):
        return checkpoints[-1].path
    problem = "has no checkpoint" if path.exists() else "does not exist"
    raise InputError(
        f"run.start_from: {named} {problem}. Give a run directory that has one, or a path that "
        "`monarch-slurm checkpoint list` shows."
    )


def _damaged(path: Path, error: CheckpointError) -> InputError:
    return InputError(f"run.start_from: {path} is damaged: {error}. Name another checkpoint.")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or another user's file
        shutil.copyfile(source, target)
        with target.open("rb") as file:
            os.fsync(file.fileno())
