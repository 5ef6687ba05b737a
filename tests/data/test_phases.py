"""Phases, from the recipe to the samples and to what may change on resuming."""

import json
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm import InputError, Recipe, load_recipe
from monarch_slurm.data.corpus import corpus_has_changed
from monarch_slurm.data.corpus_builder import build_corpus
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.data.sampler import MixtureSampler
from monarch_slurm.planning.memory_model import micro_batch_of, peak_tensors
from monarch_slurm.recipe import Phase, TrainSection
from monarch_slurm.recipe.parallel_dims import ParallelDims, plan_layout
from monarch_slurm.recipe.phases import mixture_starts, sample_numbers_at
from monarch_slurm.run.stored_recipe import StoredRecipe, resolve_and_check_resume
from monarch_slurm.rundir import RunDir
from tests.data.inputs import as_released, write

EARLIER_FINGERPRINT = "55908276d56a81ace4eb83c77346da36cdd6fa04e09438b4f28cd93528578928"
RECIPE = """
model: {seq_len: 4}
train: {global_batch: 4}
data: {mixture: {a: 3, b: 1}, validation_fraction: 0.1}
phases:
  11: {global_batch: 8}
  21: {mixture: {c: 0.5, a: 0.5}}
  31: {skip_samples: 6}
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate("abc"):
        write(tmp_path / name, bytes(range(80 * number, 80 * number + 80)))
    write(tmp_path / "recipe.yaml", RECIPE)


def stored_with(*overrides):
    recipe = load_recipe("recipe.yaml", overrides)
    return resolve_and_check_resume(
        StoredRecipe(recipe, build_corpus(recipe, RunDir(".").path, None)), None
    )


def samples_with(*overrides):
    stored = stored_with(*overrides)
    return TokenDataset(stored.recipe, stored.corpus, RunDir(".").path)


def test_phases_merge_through_bases_overrides_objects_and_the_stored_recipe(tmp_path):
    write(
        tmp_path / "heir.yaml", "base: recipe.yaml\nphases: {11: null, 1_000: {global_batch: 1e3}}"
    )
    recipe = load_recipe("heir.yaml", ["phases.5={global_batch: '${train.steps}'}"])
    assert recipe.phases_between(5, 1000) == [
        (21, f"mixture {tmp_path}/c 0.5, {tmp_path}/a 0.5"),
        (31, "skip 6 samples"),
        (1000, "global batch 1000"),
    ]
    assert load_recipe(recipe) == recipe
    changes = ["21.mixture.c=null", "21.mixture.b=2", "31.skip_samples=null", "1000=null"]
    assert load_recipe(recipe, [f"phases.{change}" for change in changes]).phases == {
        5: Phase(global_batch=1000),
        21: Phase(mixture={f"{tmp_path}/a": 0.5, f"{tmp_path}/b": 2}),
    }
    assert load_recipe(recipe, ["phases=null"]).phases == {}
    stored_with().write(RunDir(tmp_path))
    assert StoredRecipe.read(RunDir(tmp_path)) == stored_with()
    with pytest.raises(InputError, match=r"Phase\(global_batch"):
        load_recipe(Recipe(phases={3: {"global_batch": 4}}))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("phases.0.global_batch=8", "from 1 on"),
        ("phases.global_batch=8", "named by its first step"),
        ("phases.5=8", "holds keys of its own"),
        ("phases.5.lr=1", "A phase has: global_batch, mixture, skip_samples"),
        ("phases.5.global_batch=0", "=0': phases.5.global_batch must be at least 1"),
        ("phases.5.global_batch=4k", "must be a whole number"),
        ("phases.5.skip_samples=-1", "at least 0"),
        ("phases.5.skip_samples=", "is empty"),
        ("phases.5.mixture.a=much", "must be a number"),
        ("phases.5.mixture.a=0", "phases.5.mixture: the weight"),
        ("phases.5.mixture.absent=1", "phases.5.mixture: no file matches"),
        ("phases.5.mixture.[ab]=1", "samples would repeat"),
        ("run.script=x.py", "chooses its own samples"),
        ("run.task=x.py:X", "phases.21.mixture is for the language model"),
    ],
)
def test_a_bad_phase_is_refused(overrides, message):
    with pytest.raises(InputError) as refusal:
        stored_with(overrides)
    assert message in str(refusal.value)


@pytest.mark.slow
def test_the_layout_and_the_plan_hold_for_every_phase(tracer):
    with pytest.raises(InputError, match=r"phases\.90\.global_batch \(3\) is smaller than the 4"):
        plan_layout(load_recipe("recipe.yaml", ["phases.90.global_batch=3"]), 2, 2)
    one = ParallelDims(1, 1)
    phased, steady = (
        load_recipe("recipe.yaml", overrides)
        for overrides in ([], ["phases=null", "train.global_batch=8"])
    )
    assert peak_tensors(phased, one) == peak_tensors(steady, one)
    uneven = load_recipe(phased, ["train.micro_batch=7", "phases.50.global_batch=7"])
    assert micro_batch_of(uneven, one) == 7  # the batch of 8 makes two passes of 4


PHASES = st.builds(
    Phase,
    global_batch=st.none() | st.integers(1, 9),
    mixture=st.sampled_from([{}, {"a": 1.0}]),
    skip_samples=st.none() | st.integers(0, 9),
)


@given(st.dictionaries(st.integers(1, 12), PHASES), st.integers(0, 12), st.integers(0, 50))
def test_a_mixture_starts_where_walking_the_steps_arrives(phases, resumed_at, head_start):
    recipe = Recipe(train=TrainSection(global_batch=3), phases=phases)
    used = [head_start]
    for step in range(1, 13):
        used.append(sample_numbers_at(recipe, step, used[-1]).stop)
    walked = {step: used[step - 1] for step, phase in phases.items() if phase.mixture}
    assert mixture_starts(recipe, resumed_at, used[resumed_at]) == walked


SHARES = st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any)


@given(st.lists(st.tuples(st.integers(0, 30), SHARES), min_size=1, max_size=5))
def test_no_turn_of_a_source_is_repeated_or_lost(spans):
    starts = [sum(length for length, _ in spans[:index]) for index in range(len(spans))]
    dealer = MixtureSampler(
        [(start, shares) for start, (_, shares) in zip(starts, spans, strict=True)]
    )
    turns = defaultdict(list)
    for start, (length, shares) in zip(starts, spans, strict=True):
        for source, turn in map(dealer.locate, range(start, start + length)):
            assert shares[source]
            turns[source].append(turn)
    assert all(taken == list(range(len(taken))) for taken in turns.values())


def test_sources_go_on_from_where_they_stood_and_validation_stays():
    phased, plain = samples_with("phases.41.mixture.b=1"), samples_with("phases=null")
    ours, theirs = (each.training(range(1000)).tokens.tolist() for each in (phased, plain))
    assert ours[:120] == theirs[:120]
    assert Counter(row[0] // 80 for row in ours[120:286]) == {0: 83, 2: 83}
    assert {row[0] // 80 for row in ours[286:]} == {1}
    for source in (0, 1):
        new, old = ([row for row in rows if row[0] // 80 == source] for rows in (ours, theirs))
        assert new[:170] == old[:170]
    held_out = [s.validation(range(s.validation_count)).tokens.tolist() for s in (phased, plain)]
    assert held_out[0] == held_out[1] != []


def test_a_mixture_that_names_the_files_of_data_files_goes_on_with_them():
    files = ["data.mixture.a=null", "data.mixture.b=null", "data.files=a"]
    ours, theirs = (
        samples_with(*files, *more).training(range(200)).tokens.tolist()
        for more in ([], ["phases=null"])
    )
    assert [row for row in ours if row[0] < 80] == theirs[:160]


def test_a_run_from_before_phases_keeps_its_fingerprint_and_can_gain_them(tmp_path):
    rundir = RunDir(tmp_path)
    stored_with("phases=null").write(rundir)
    content = json.loads(rundir.recipe.read_text())
    del content["recipe"]["phases"]
    content["corpus"] = as_released(stored_with("phases=null").corpus, EARLIER_FINGERPRINT)
    rundir.recipe.write_text(json.dumps(content))
    earlier = StoredRecipe.read(rundir)
    assert resolve_and_check_resume(stored_with(), earlier, [10]) == stored_with()
    write(tmp_path / "b", b"b" * 80)
    with pytest.raises(InputError, match="content, has changed"):
        resolve_and_check_resume(stored_with(), earlier, [10])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("phases.30.skip_samples=1", "step 30 was (none) and is now (skip 1 samples)"),
        ("phases.21=null", "/runs/recipe 20`"),
        ("phases.21.mixture.c=1", "monarch-slurm checkpoint rewind "),
        ("phases.11.global_batch=9", "no earlier checkpoint"),
        ("train.global_batch=8", "add a phase: phases.31.global_batch=N"),
        ("data.mixture.b=2", "add a phase: phases.31.mixture."),
    ],
)
def test_the_steps_up_to_the_newest_checkpoint_cannot_change(override, message):
    with pytest.raises(InputError) as refusal:
        resolve_and_check_resume(stored_with(override), stored_with(), [20, 30])
    assert message in str(refusal.value)


def test_later_phases_may_change_and_a_phases_data_may_move_but_not_change(tmp_path):
    earlier = stored_with()
    write(tmp_path / "moved", (tmp_path / "c").read_bytes())
    moved = ["phases.21.mixture.c=null", "phases.21.mixture.moved=0.5"]
    for overrides in (["phases.31=null"], ["phases.31.mixture.b=1"], moved):
        found = stored_with(*overrides)
        assert resolve_and_check_resume(found, earlier, [20, 30]) == found
    assert not corpus_has_changed(earlier.corpus, tmp_path)
    write(tmp_path / "c", "other text" * 8)
    assert corpus_has_changed(earlier.corpus, tmp_path)
    with pytest.raises(InputError, match="step 21 has other data now"):
        resolve_and_check_resume(stored_with(), earlier, [20, 30])
    assert resolve_and_check_resume(stored_with(), earlier, [20]).corpus != earlier.corpus
