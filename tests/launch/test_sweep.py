from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm import InputError
from monarch_slurm.launch.sweep import split_values, split_words, sweep_members
from monarch_slurm.slurm.job import SlurmJob
from tests.support.runs import SMALL


def hyperparameter_view(logdir):
    """Each session's values and metrics, as TensorBoard's own backend gives them to its page."""
    from tensorboard import context
    from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
    from tensorboard.plugins import base_plugin
    from tensorboard.plugins.hparams import api_pb2, backend_context, list_session_groups

    runs = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(logdir))
    runs.Reload()
    provider = data_provider.MultiplexerDataProvider(runs, str(logdir))
    backend = backend_context.Context(base_plugin.TBContext(data_provider=provider))
    request = api_pb2.ListSessionGroupsRequest(
        slice_size=100, allowed_statuses=api_pb2.Status.values()
    )
    answer = list_session_groups.Handler(context.RequestContext(), backend, "", request).run()
    return [
        (
            {name: getattr(v, v.WhichOneof("kind")) for name, v in group.hparams.items()},
            {metric.name.tag: metric.value for metric in group.metric_values},
        )
        for group in answer.session_groups
    ]


def members(*words):
    return sweep_members(SMALL, *split_words(["run.dir=/sweep", *words]))[1]


def test_the_members_are_the_product_and_have_readable_places():
    found = members("optimizer.lr=1e-3,3e-3", "run.seed=1,2", "env.OUT=${run.dir}/out")
    assert [(m.recipe.optimizer.lr, m.recipe.run.seed) for m in found] == [
        (0.001, 1),
        (0.001, 2),
        (0.003, 1),
        (0.003, 2),
    ]
    assert found[1].recipe.run.dir == "/sweep/lr-0.001_seed-2"
    assert found[1].recipe.env == {"OUT": "/sweep/lr-0.001_seed-2/out"}
    from_python = sweep_members(
        SMALL, {"run.seed": [2], "optimizer.lr": [0.001]}, ["run.dir=/sweep"]
    )
    assert from_python[1][0].recipe.run == found[1].recipe.run


def test_values_may_hold_commas_and_anything_else():
    found = members(r"""env.X="a,b",a\,b c,../..,it's""", r"env.FIXED=1\,2")
    assert [m.recipe.env["X"] for m in found] == ["a,b", "a,b c", "../..", "it's"]
    assert {m.recipe.env["FIXED"] for m in found} == {"1,2"}
    assert {Path(m.recipe.run.dir).parent for m in found} == {Path("/sweep")}
    lists = members("data.files=[/a,/b],[/c]")
    assert [m.recipe.data.files for m in lists] == [["/a", "/b"], ["/c"]]


@given(st.lists(st.text("ab, \n=/", min_size=1), min_size=1))
def test_escaped_commas_come_back(values):
    assert split_values(",".join(value.replace(",", r"\,") for value in values)) == values


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["cluster.nodes=1,2"], "changes sbatch's --nodes"),
        (["cluster.threads_per_proc=1,2"], "changes sbatch's --cpus-per-task"),
        (["slurm.time=10,20"], "slurm.time cannot vary"),
        (["run.seed=1,2", "run.dir=/a/${run.seed}"], "changes run.dir"),
        (["run.seed=1"], "Nothing varies"),
        (["run.seed=1,"], "empty value"),
        (["run.seed=1,2", "run.seed=3"], "given twice"),
        (["optimizer.lr=1e-3,0.001"], "comes up twice"),
        (["optimizer.lr=1e-3,fast"], "must be a number"),
        ([f"env.{name}=0,1,2,3" for name in "ABCDE"], "1024 runs, and a sweep has at most 1000"),
    ],
)
def test_bad_sweeps_are_refused(words, complaint):
    with pytest.raises(InputError, match=complaint):
        members(*words)


@pytest.mark.parametrize("key", ["optimizer.lr", "run.seed"])
@pytest.mark.slow
def test_a_sweep_of_a_script_varies_only_what_reaches_the_script(key):
    words = ["run.script=this", f"{key}=1,2", "env.SIZE=small,large"]
    with pytest.raises(InputError, match=f"{key} has no effect on your own code"):
        members(*words)
    found = members(*words, f"run.args=--value=${{{key}}}")
    assert len({(*member.recipe.run.args, member.recipe.env["SIZE"]) for member in found}) == 4


def test_a_member_never_goes_by_the_id_of_its_array(monkeypatch):
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert SlurmJob.from_environment().id == "7_0"


def test_the_hparams_view_has_the_members_even_after_a_restart(tmp_path):
    from monarch_slurm.rundir.tfevents import EventWriter, write_hyperparameters

    values = [{"optimizer.lr": rate, "train.compile": False, "env.X": "é"} for rate in (1, 2)]
    for index, own in enumerate(values):
        (folder := tmp_path / str(index)).mkdir()
        write_hyperparameters(folder, own)
        for generation, loss in ((1, 9.0), (2, 4.0 + index)):
            curves = EventWriter(folder, generation, 0)
            curves.add(1, {"train/loss": loss})
            curves.close()
    assert hyperparameter_view(tmp_path) == [
        (values[0], {"train/loss": 4.0}),
        (values[1], {"train/loss": 5.0}),
    ]
