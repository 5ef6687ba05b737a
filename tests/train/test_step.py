"""The step on one rank: its loss, its memory, and how little it waits for the device."""

import copy
import tempfile
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from monarch_slurm import load_recipe
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.models.llama import Llama, flops_per_token
from monarch_slurm.models.loss import IGNORED, summed_loss
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.recipe import ModelSection
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.train.metrics import AsyncMetrics
from monarch_slurm.train.step import build_engine
from monarch_slurm.train.task import load_task
from monarch_slurm.worker.protocol import NonFiniteLossError
from monarch_slurm.worker.step_gate import StepGate
from monarch_slurm.worker.step_loop import StepLoop
from tests.models.attention_cases import documents_of
from tests.support.reference import train_plainly
from tests.support.runs import REPOSITORY, SMALL, Experiment

CPU = torch.device("cpu")


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.seen.append((str(operation), getattr(result, "shape", ())))
        return result


@pytest.fixture
def engine_for(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    groups = init_mesh(dist.HashStore(), ParallelDims(1, 1), 0, CPU, timedelta(minutes=1))

    def build(*settings, is_fresh=True):
        folder = tempfile.mkdtemp(dir=tmp_path)
        launch = check_launch(load_recipe(SMALL, [f"run.dir={folder}/run", *settings]), 1)
        launch.claim()  # writes the checksums of the data
        recipe = launch.stored.recipe
        task = load_task(recipe) if recipe.run.task else CausalLMTask.of(launch.stored, CPU)
        engine = build_engine(recipe, task, groups)
        if is_fresh:
            engine.initialize()
        return engine

    yield build
    dist.destroy_process_group()


def test_the_loss_and_its_gradients_never_need_all_logits():
    torch.manual_seed(0)
    inputs = [torch.randn(2, 15, 8, requires_grad=True), torch.randn(99, 8, requires_grad=True)]
    targets = torch.randint(99, (2, 15)).where(torch.rand(2, 15) < 0.7, IGNORED)
    plain = functional.cross_entropy(functional.linear(*inputs).mT, targets, reduction="sum")
    with Operations() as operations:
        loss = summed_loss(*inputs, targets, chunk_tokens=4)
        gradients = torch.autograd.grad(loss / 3, inputs)
    torch.testing.assert_close((loss, gradients), (plain, torch.autograd.grad(plain / 3, inputs)))
    assert (
        max(shape[0] for _, shape in operations.seen if shape[1:] == (99,)) == 8
    )  # the head, turned


def test_masked_documents_are_read_as_if_alone():
    model = Llama(ModelSection(dim=32, layers=2, heads=4, kv_heads=2))
    tokens, documents = torch.arange(9)[None], documents_of([[4, 5]])
    apart = torch.cat([model(tokens[:, :4]), model(tokens[:, 4:])], 1)
    torch.testing.assert_close(model(tokens, documents=documents), apart)
    assert not torch.allclose(model(tokens), apart, atol=1e-3)


def test_the_loss_is_the_mean_over_the_counted_tokens_of_the_whole_batch(engine_for):
    engine = engine_for("train.micro_batch=2", "train.global_batch=6")
    samples, plain = engine.task.samples, copy.deepcopy(engine.model)
    read, counted = samples.training, torch.arange(16) < torch.tensor([0, 0, 1, 3, 9, 16])[:, None]
    samples.training = lambda numbers: read(numbers)._replace(
        counted=counted[list(numbers)].numpy()
    )
    figures = engine.step(1, engine.read(1)).metrics
    tokens = torch.from_numpy(read(range(6)).tokens)
    loss = functional.cross_entropy(plain(tokens[:, :-1])[counted], tokens[:, 1:][counted])
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, plain.parameters()))
    torch.testing.assert_close(figures, {"loss": loss, "grad_norm": norm})


@pytest.mark.slow
def test_recomputation_repeats_all_matrix_products_or_none(engine_for):
    counts = {}
    for mode in ("none", "selective", "full"):
        engine = engine_for(f"train.activation_checkpointing={mode}", "train.global_batch=2")
        with Operations() as operations:
            engine.step(1, engine.read(1))
        names = [name for name, _ in operations.seen]
        counts[mode] = (names.count("aten.mm.default"), names.count("aten.silu.default"))
    assert counts["selective"] == (counts["none"][0], 2 * counts["none"][1])
    assert counts["full"][0] > counts["none"][0]


def test_a_task_built_on_meta_with_a_counting_optimizer_resumes_exactly(engine_for):
    settings = [f"run.task={REPOSITORY}/tests/train/awkward.py:OnMeta", "train.micro_batch=1"]
    settings += ["train.activation_checkpointing=selective"]
    first, second = engine_for(*settings), engine_for(*settings, is_fresh=False)
    first.step(1, first.read(1))
    assert first.state.optimizer.state()["param_group 0", "count"] == 1
    second.state.restore(
        lambda own: [own[p].data.copy_(t) for p, t in first.state.tensors().items()]
    )
    for step in (2, 3):
        figures = [engine.step(step, engine.read(step)).metrics for engine in (first, second)]
        assert figures[0] == figures[1]  # and so no NaN

    (copied := copy.deepcopy(first.model))[0].weight.data.zero_()
    assert not copied(torch.ones(6)).equal(first.model(torch.ones(6)))


def test_a_slow_device_is_read_once_a_step_and_a_step_late(engine_for, monkeypatch):
    engine, story, reports = engine_for(), [], []
    step, read = engine.step, AsyncMetrics.read
    engine.step = lambda number, *rest: story.append(number) or step(number, *rest)
    monkeypatch.setattr(AsyncMetrics, "is_ready", lambda _: False)
    monkeypatch.setattr(AsyncMetrics, "read", lambda self: story.append("read") or read(self))
    loop = StepLoop(engine, Position(), {6}, None, reports.append)
    with Operations() as operations:
        for last in (1, 3, 4, 7):
            loop.train(last)
    assert story == [1, "read", 2, 3, "read", 4, "read", 5, "read", "read", 7]
    assert "aten._local_scalar_dense.default" not in dict(operations.seen)
    assert (loop.settle().step, loop.position.samples) == (7, 7 * 24)
    assert [[s.step for s in report.steps] for report in reports] == [[1], [2, 3], [4], [5, 6, 7]]

    engine.model.norm.weight.data.fill_(torch.nan)
    loop.train(8)
    with pytest.raises(NonFiniteLossError, match="Step 8"):
        loop.settle()  # as before every save


def test_a_grant_that_is_cut_short_reports_its_steps_once(engine_for, monkeypatch):
    monkeypatch.setattr("monarch_slurm.worker.step_loop.STEP_GATE", gate := StepGate())
    monkeypatch.setattr(AsyncMetrics, "is_ready", lambda _: False)
    loop = StepLoop(engine_for(), Position(), set(), None, (reports := []).append)
    loop.train(2)
    gate.limit((1, 1), 4)
    loop.train(6)
    assert gate.has_refused and loop.finish().step == 4
    assert [[s.step for s in report.steps] for report in reports] == [[1, 2], [3, 4]]


def test_mfu_counts_what_torch_counts_and_needs_a_known_peak():
    config = ModelSection(dim=32, layers=2, heads=4, kv_heads=2, seq_len=16)
    tokens = torch.zeros(1, 16, dtype=torch.long)
    plain_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain_attention, FlopCounterMode(display=False) as counter:
        Llama(config)(tokens).sum().backward()
    assert counter.get_total_flops() == 16 * flops_per_token(config)
    task = CausalLMTask(load_recipe(SMALL), SimpleNamespace(fill=1.0))
    assert "mfu" not in task.throughput_metrics(1, 2)
    task.peak_flops = 16 * flops_per_token(task.recipe.model)
    assert task.throughput_metrics(1, 2)["mfu"] == 0.5


@pytest.mark.slow
@pytest.mark.long
def test_compiled_blocks_are_reused_on_a_node_with_an_empty_cache(tmp_path):
    settings = [
        "train.compile=true",
        "train.activation_checkpointing=full",
        "cluster.procs_per_node=1",
    ]
    run = Experiment(tmp_path, *settings, "env.TORCH_LOGS=torch._inductor.codecache")
    for steps in (2, 4):
        (run.dir / "logs/rank-0.log").unlink(missing_ok=True)
        cache = f"env.TORCHINDUCTOR_CACHE_DIR={tmp_path}/cache-{steps}"
        assert (result := run.run(f"train.steps={steps}", cache)).returncode == 0, result.stdout
        log = (run.dir / "logs/rank-0.log").read_text()
        assert ("cache hit" in log, "cache miss" in log) == (steps == 4, steps == 2), log
    assert run.losses() == pytest.approx(train_plainly(run.dir)[1], abs=1e-5)
