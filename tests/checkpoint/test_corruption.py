"""A flipped bit changes a checksum, and is never saved."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver
from monarch_slurm.checkpoint.staging import Stager, checksum


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.int64]), st.integers(0, 2**20))
def test_any_flipped_bit_changes_a_checksum(dtype, place):
    tensor = (torch.arange(15.0) * 1000).to(dtype).view(3, 5)
    before = checksum(tensor)
    tensor.view(-1).view(torch.uint8)[place // 8 % tensor.nbytes] ^= 1 << place % 8
    assert checksum(tensor) != before


def test_a_flip_after_the_comparison_is_not_written(tmp_path):
    state = {("model", "w"): (weights := torch.ones(9))}
    agreed = {("model", "w"): int(checksum(weights))}
    weights.view(torch.int32)[4] ^= 1
    writing = Saver(Stager(state), 0, torch.device("cpu")).save(tmp_path, Position(), b"", agreed)
    assert "model.w was corrupted" in str(writing.exception())
    assert not list(tmp_path.iterdir())
