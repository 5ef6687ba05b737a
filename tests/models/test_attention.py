"""Every way of computing attention gives each document the result that it would have alone."""

import subprocess
import sys

import pytest
import torch

from monarch_slurm import compat
from monarch_slurm.models import attention
from monarch_slurm.models.attention import attend
from tests.models.attention_cases import LONG, OPTIONS, SHORT, check, documents_of
from tests.support.runs import REPOSITORY


@pytest.mark.parametrize("is_packed", [True, False], ids=["packed", "whole"])
@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("name", OPTIONS)
def test_outputs_and_gradients_match_the_formula(name, lengths, is_packed):
    check(name, lengths, is_packed)


def test_a_document_ends_with_its_row():
    documents = documents_of([[3], [2, 1]])
    assert documents.positions.tolist() == [[0, 1, 2], [0, 1, 0]]
    assert documents.offsets.tolist() == [0, 3, 5, 6]


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}])
@pytest.mark.parametrize("lengths", [SHORT, LONG], ids=["short", "long"])
def test_dropout_drops_weights_and_keeps_their_mean(lengths, options):
    torch.manual_seed(0)
    ones = torch.ones(2, 8, sum(lengths[0]), 4)
    output = attend(ones, ones, ones, documents_of(lengths), dropout=0.5, **options)
    assert set(output[:, :, 0].flatten().tolist()) == {0, 2}
    assert float(output.mean()) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("is_rocm", "is_compiled", "is_2_10", "kernel"),
    [
        (True, True, True, "_flex"),
        (False, True, True, "_varlen"),
        (True, False, True, "_varlen"),
        (True, True, False, "_varlen"),
    ],
)
def test_torch_2_10_on_rocm_does_not_compile_the_variable_length_kernel(
    monkeypatch, is_rocm, is_compiled, is_2_10, kernel
):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.version, "hip", "7.1" if is_rocm else None)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiled)
    monkeypatch.setattr(compat, "has_varlen_windows", lambda: not is_2_10)
    monkeypatch.setattr(compat, "has_flash_kernel", lambda *_: True)
    for name in ("_flex", "_varlen"):
        monkeypatch.setattr(attention, name, lambda *_, name=name: name)
    ones = torch.ones(2, 2, 40, 16, dtype=torch.bfloat16)
    assert attend(ones, ones, ones, documents_of(SHORT)) == kernel


def test_a_gpu_without_a_flash_kernel_takes_the_documents_one_at_a_time(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # torch has no such kernel for a CPU tensor
    check("plain", LONG, True, dtype=torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_gpu_kernels_match_the_formula_without_a_dense_mask(gpus):
    command = [sys.executable, "-m", "tests.models.attention_cases"]
    result = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
