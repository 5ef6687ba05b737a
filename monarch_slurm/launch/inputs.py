"""Gathers a run's model, tokenizer and data at launch, where there is a network."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from monarch_slurm.data.corpus import Corpus
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.hub import fetch
from monarch_slurm.data.token_files import TOKENIZER_DIR
from monarch_slurm.errors import InputError
from monarch_slurm.models.hf_import import (
    CONFIG_FILES,
    WEIGHT_FILES,
    with_checked_weights,
    with_imported_model,
)
from monarch_slurm.recipe.entry_point import check_entry_point
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recipe.validate import check_model
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, replace_file


def gather_inputs(
    recipe: Recipe, rundir: RunDir, earlier: StoredRecipe | None, scratch: Path
) -> StoredRecipe:
    """Check and fetch what the run trains from, and fill in the keys that follow from it.

    Files for the run directory are left in `scratch`. A run that resumes needs no network.
    """
    run = recipe.run
    for key, entry in run.own_code.items():
        check_entry_point(key, entry, same_python=recipe.slurm.shares_our_python)
    if run.task and recipe.slurm.shares_our_python:
        _try_task(recipe)
    if run.task or run.runs_user_code:
        return StoredRecipe(recipe, Corpus())

    source, weights = recipe.model.init_from, None
    if source and earlier and source == earlier.recipe.model.init_from:
        recipe = with_imported_model(recipe, earlier.recipe.model)
    elif source:
        recipe = with_imported_model(recipe)  # before the large download, which it may spare
        check_model(recipe)
        weights = fetch("model.init_from", source, (*CONFIG_FILES, *WEIGHT_FILES))
        recipe = with_checked_weights(recipe, weights)
        (copies := scratch / rundir.imported_config.name).mkdir()
        for name in CONFIG_FILES:
            if (weights / name).exists():
                shutil.copyfile(weights / name, copies / name)

    tokenizer = recipe.data.tokenizer or source
    was = earlier and (earlier.recipe.data.tokenizer or earlier.recipe.model.init_from)
    data, own_copy = recipe.data, rundir.inputs / TOKENIZER_DIR
    if earlier and data.chat_template == earlier.recipe.data.chat_template and own_copy.is_dir():
        tokenizer = str(own_copy) if tokenizer and tokenizer == was else tokenizer
        data = replace(data, chat_template=data.chat_template and str(own_copy))
    before = earlier.corpus if earlier else None
    corpus = build_corpus(replace(recipe, data=data), scratch, tokenizer, before, rundir.inputs)
    model = replace(recipe.model, vocab_size=recipe.model.vocab_size or corpus.vocab_size)
    check_model(recipe := replace(recipe, model=model))
    return StoredRecipe(recipe, corpus, str(weights) if weights else None)


def install_inputs(scratch: Path, rundir: RunDir, *, is_fresh: bool) -> None:
    """Copy what `gather_inputs` left in `scratch` into the run directory."""
    if is_fresh:
        shutil.rmtree(rundir.inputs, ignore_errors=True)
    for folder, _, names in os.walk(scratch):
        for name in names:
            copy = rundir.inputs / Path(folder, name).relative_to(scratch)
            copy.parent.mkdir(parents=True, exist_ok=True)
            replace_file(copy, Path(folder, name).read_bytes())


def _try_task(recipe: Recipe) -> None:
    """Import the user's task, so that a mistake in it shows before the job waits in the queue."""
    from monarch_slurm.train.task import find_task

    try:
        find_task(recipe)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        problem = f"importing {recipe.run.task} raised {type(error).__name__}: {error}"
        if isinstance(error, ModuleNotFoundError | NameError | SystemExit):
            raise InputError(f"run.task: {problem}. Mend that, then start again.") from None
        print(f"note: {problem}. It may work on a compute node.", file=sys.stderr)
