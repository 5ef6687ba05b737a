"""The copy of the recipe in the run directory, which every job of a launch trains from."""

from dataclasses import asdict, dataclass, replace

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.corpus import Corpus
from monarch_slurm.recipe.keys import KEYS, from_dict
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir, read_json, write_json

_FIXED_KEYS = [
    *(name for name in KEYS if name.startswith("model.")),
    "run.seed",
    "train.global_batch",
    "data.tokenizer",
    "data.validation_fraction",
]


@dataclass(frozen=True)
class StoredRecipe:
    recipe: Recipe
    corpus: Corpus

    @classmethod
    def read(cls, rundir: RunDir) -> "StoredRecipe":
        try:
            content = read_json(rundir.recipe)
            return cls(from_dict(content["recipe"]), Corpus(**content["corpus"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Cannot read {rundir.recipe}, the record of what this run trains: {error}. "
                "Restore the file, or choose another run.dir."
            ) from None

    def write(self, rundir: RunDir) -> None:
        write_json(rundir.recipe, asdict(self), private=True)  # `env` may hold a secret


def pin(recipe: Recipe, corpus: Corpus, earlier: StoredRecipe | None) -> StoredRecipe:
    """Fix the derived values that must not drift, and refuse what `earlier` cannot continue as."""
    if earlier and (kind := _kind(earlier.recipe)) != _kind(recipe):
        raise InputError(
            f"Cannot resume {recipe.run.dir} with {_kind(recipe)}: its checkpoints are those of "
            f"{kind}. Start a new run with another run.dir."
        )
    if recipe.run.has_guest:
        return StoredRecipe(recipe, corpus)
    model, optimizer = recipe.model, recipe.optimizer
    began_with = earlier.recipe.optimizer.schedule_steps if earlier else recipe.train.steps
    recipe = replace(
        recipe,
        model=replace(
            model,
            kv_heads=model.kv_heads or model.heads,
            ffn_dim=model.ffn_width,
        ),
        optimizer=replace(optimizer, schedule_steps=optimizer.schedule_steps or began_with),
    )
    if earlier:
        changes = [
            f"{name} was {KEYS[name].of(earlier.recipe)} and is now {KEYS[name].of(recipe)}"
            for name in _FIXED_KEYS
            if KEYS[name].of(earlier.recipe) != KEYS[name].of(recipe)
        ]
        if any(change.startswith("model.dim ") for change in changes):  # it follows from dim
            changes = [change for change in changes if not change.startswith("model.ffn_dim ")]
        if corpus.fingerprint != earlier.corpus.fingerprint:
            changes.append("the content of data.files has changed")
        if changes:
            raise InputError(
                f"Cannot resume {recipe.run.dir}: {'; '.join(changes)}. "
                "Change that back, or start a new run with another run.dir."
            )
    return StoredRecipe(recipe, corpus)


def _kind(recipe: Recipe) -> str:
    run = recipe.run
    return (
        "a run.script" if run.script else "a run.program" if run.program else "the built-in trainer"
    )
