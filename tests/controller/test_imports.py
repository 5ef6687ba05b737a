"""The controller starts with every job and every takeover, so it imports no more than it needs."""

import subprocess
import sys

import pytest

# Some releases of torch import the compiler with their distributed packages.
PROGRAM = """
import gc, os, sys
gc.disable()
import torch.distributed.checkpoint, torch.distributed.fsdp, torch.distributed.tensor.parallel
unavoidable = set(sys.modules)
import monarch_slurm.controller.controller
print(*sys.modules.keys() - unavoidable, flush=True)
os._exit(0)
"""


@pytest.mark.slow
def test_the_controller_imports_neither_the_compiler_nor_transformers():
    imported = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split()
    assert "monarch_slurm.controller.controller" in imported
    assert not {"torch._dynamo", "transformers", "peft"} & set(imported)
