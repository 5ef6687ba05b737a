"""Compares `attend` with the textbook formula, on each document by itself, in fp64 on the CPU.

python -m tests.models.attention_cases runs every case on a GPU.
"""

import itertools

import numpy
import torch

from monarch_slurm.models.attention import Documents, attend

OPTIONS = {
    "plain": {},
    "scaled": {"scale": 0.4},
    "window": {"window": 20},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": torch.tensor([-1.0, 0.0, 1.0, 3.0]), "window": 150},
}
SHORT, LONG = [[1, 30, 9], [40]], [[1, 600, 99], [130, 200, 370]]
"""The lengths of each row's documents."""


def formula(query, key, value, scale=0.25, window=10**6, softcap=None, sinks=None):
    scores = query @ key.repeat_interleave(2, 0).mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = scores.exp().tril().triu(1 - window)
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights / total @ value.repeat_interleave(2, 0)


def expected(query, key, value, lengths, **options):
    rows = []
    for *row, sizes in zip(query, key, value, lengths, strict=True):
        pieces = zip(*(tensor.split(sizes, 1) for tensor in row), strict=True)
        rows.append(torch.cat([formula(*piece, **options) for piece in pieces], 1))
    return torch.stack(rows)


def documents_of(lengths):
    return Documents.of(numpy.array([numpy.repeat(range(len(row)), row) for row in lengths]))


def check(name, lengths, is_packed, device="cpu", dtype=torch.float32, function=attend):
    options, device = OPTIONS[name], torch.device(device)
    lengths = lengths if is_packed else [[sum(row)] for row in lengths]
    generator = torch.Generator().manual_seed(0)
    *inputs, weights = (
        torch.randn(2, sum(lengths[0]), heads, 16, generator=generator).to(dtype).transpose(1, 2)
        for heads in (4, 2, 2, 4)
    )
    inputs += [options["sinks"]] if "sinks" in options else []
    documents = documents_of(lengths).to(device) if is_packed else None

    def results(compute, where, *conversion):
        leaves = [tensor.to(*conversion, copy=True).requires_grad_() for tensor in inputs]
        output = compute(*leaves[:3], where, **options | dict(zip(["sinks"], leaves[3:])))  # noqa: B905
        gradients = torch.autograd.grad((output * weights.to(*conversion)).sum(), leaves)
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            again = compute(*leaves[:3], where, **options | dict(zip(["sinks"], leaves[3:])))  # noqa: B905
        return [tensor.detach().cpu().double() for tensor in (output, again, *gradients)]

    ours, theirs = results(function, documents, device), results(expected, lengths, torch.float64)
    for got, wanted in zip(ours, theirs, strict=True):
        error = float((got - wanted).norm() / wanted.norm())
        assert error < (1e-5 if dtype == torch.float32 else 0.02), (name, dtype, is_packed, error)


def largest_tensor_of_a_pass(dtype, length):
    """The most elements in any result of an operator, for a row of many documents on a GPU."""
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class Measuring(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    query = torch.randn(1, 2, length, 16, device="cuda", dtype=dtype, requires_grad=True)
    documents = documents_of([[64] * (length // 64)]).to(query.device)
    with Measuring():
        attend(query, query, query, documents).sum().backward()
    return max(sizes)


def check_on_gpu():
    for name, dtype in itertools.product(OPTIONS, (torch.bfloat16, torch.float32)):
        if dtype == torch.bfloat16 or name in ("plain", "sinks"):
            check(name, LONG, True, "cuda", dtype)
    check("window", LONG, False, "cuda", torch.bfloat16)
    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    check("plain", LONG, True, "cuda", torch.bfloat16, compiled)
    with torch._dynamo.config.patch(error_on_recompile=True):
        check("plain", [[700], [350, 350]], True, "cuda", torch.bfloat16, compiled)
    check("sinks", LONG, True, "cuda", torch.bfloat16, compiled)
    for dtype in (torch.bfloat16, torch.float32):
        assert largest_tensor_of_a_pass(dtype, 1024) < 1024**2 / 8


if __name__ == "__main__":
    check_on_gpu()
