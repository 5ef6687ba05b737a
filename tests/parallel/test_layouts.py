import json
import subprocess
import sys

import pytest
import torch

from monarch_slurm import load_recipe
from monarch_slurm.launch.preflight import check_launch
from tests.support.reference import train_plainly
from tests.support.runs import REPOSITORY, SMALL

pytestmark = pytest.mark.slow

# No size divides evenly that need not.
COMMON = "train.steps=4 train.global_batch=9 train.eval_samples=5 train.sample_tokens=3"
COMMON += " model.heads=8 model.kv_heads=4 model.vocab_size=259 model.ffn_dim=44 optimizer.lr=1e-2"
COMMON += " optimizer.warmup_steps=2 model.layers=1"
# Adam magnifies the rounding error of a gradient near eps, and the text differs between Pythons.
COMMON += " optimizer.eps=1e-6"
TIED = "model.tie_embeddings=true model.head_dim=6"
MUON = "optimizer.name=muon"
CASES = {
    "alone": ((1, 1, 1), "", ""),
    "replicas": ((3, 1, 1), "", "train.micro_batch=2 train.activation_checkpointing=selective"),
    "shards": ((1, 4, 1), "", "train.micro_batch=1"),
    "zero 2": ((1, 3, 1), "", "parallel.zero_stage=2 train.micro_batch=2"),
    "tensor": ((1, 1, 4), "", ""),
    "replicas x shards": ((2, 2, 1), "", "train.activation_checkpointing=full"),
    "replicas x tensor": ((2, 1, 2), "", "train.activation_checkpointing=selective"),
    "shards x tensor": ((1, 3, 2), "", "parallel.zero_stage=2 train.micro_batch=2"),
    "all three": ((2, 2, 2), "", "train.activation_checkpointing=full"),
    "tied, replicas": ((2, 1, 1), TIED, ""),
    "tied, shards x tensor": ((1, 2, 2), TIED, ""),
    "muon, alone": ((1, 1, 1), MUON, ""),
    "muon, all three": ((2, 2, 2), MUON, ""),
    "bf16, replicas": ((2, 1, 1), "bf16", "train.precision=bf16"),
    "bf16, shards x tensor": ((1, 2, 2), "bf16", "train.precision=bf16"),
}


def test_each_layout_matches_a_plain_loop_resumes_exactly_and_loads_the_others(tmp_path, subtests):
    for name, ((replicate, shard, tensor), model, more) in CASES.items():
        settings = [*COMMON.split(), *model.removeprefix("bf16").split(), *more.split()]
        settings += [f"run.dir={tmp_path / name}", f"parallel.tensor={tensor}"]
        settings += [f"cluster.procs_per_node={replicate * shard * tensor}"]
        check_launch(load_recipe(SMALL, settings), 1).claim()
    cases = {name: {"layout": layout, "model": model} for name, (layout, model, _) in CASES.items()}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.parallel.layouts", tmp_path]
    subprocess.run(command, cwd=REPOSITORY, check=True, timeout=900)

    results = json.loads((tmp_path / "found.json").read_text())
    assert results.keys() == CASES.keys()
    for name, found in results.items():
        with subtests.test(name):
            _, losses, norms, validation = train_plainly(tmp_path / name)
            assert max(norms) > 1, "clipping must have been exercised"
            ours = [step["loss"] for step in found["steps"]]
            if name.startswith("bf16"):
                assert ours == pytest.approx(losses, abs=0.02) and ours != pytest.approx(
                    losses, abs=1e-6
                )
            else:
                # torch's Muon rounds to bf16. The checkpoints below compare ours with itself.
                slack = 200 if name.startswith("muon") else 1
                assert ours == pytest.approx(losses, abs=1e-5 * slack)
                assert [step["grad_norm"] for step in found["steps"]] == pytest.approx(
                    norms, rel=1e-4 * slack
                )
                assert found["validation"] == {"loss": pytest.approx(validation, abs=1e-5 * slack)}
                simplest = next(iter(found["loads"]))
                assert found["texts"] == results[simplest]["texts"]
                saved = [torch.load(*tmp_path.glob(f"{n}/*/*/whole.pt")) for n in (name, simplest)]
                torch.testing.assert_close(*saved, atol=1e-4, rtol=0)
            assert (found["resumed"], found["is_exact"]) == (found["steps"][2:], True)
            assert len(found["loads"]) > 1 and all(found["loads"].values()), found["loads"]
