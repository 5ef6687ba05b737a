import io
import shutil
import sys
from functools import partialmethod

import argcomplete
import pytest

from monarch_slurm.cli import main
from tests.support.terminal import terminal


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("checkpoint ex", ["export"]),
        ("status 'my run' --w", ["--watch"]),
        ("status ", ["only.yaml"]),
        ("checkpoint export run out --dtype ", ["bf16", "fp32"]),
        ("run ", ["only.yaml"]),
        ("submit --wait a.yaml r", ["recovery.", "run."]),
        ("submit a.yaml --wait train.global", ["train.global_batch="]),
        ("run a.yaml run.seed=1 train.global", ["train.global_batch="]),
        ("run a.yaml slurm.ex", ["slurm.extra.", "slurm.extra="]),
        ("run a.yaml train.compile=", ["train.compile=false", "train.compile=true"]),
        ("run a.yaml data.files=o", ["data.files=only.yaml"]),
        ("run a.yaml cluster.presets=mi3", ["cluster.presets=mi300x"]),
        ("run a.yaml cluster.presets=mi300x,ro", ["cluster.presets=mi300x,roce"]),
        ("run a.yaml cluster.presets=on", []),
        ("nonsense", []),
    ],
)
def test_completion_follows_the_parser_and_the_schema(line, expected, tmp_path, monkeypatch):
    (tmp_path / "only.yaml").touch()
    monkeypatch.chdir(tmp_path)
    line, answer = f"monarch-slurm {line}", io.StringIO()
    asked = {"COMP_LINE": line, "COMP_POINT": str(len(line))}
    for name, value in (asked | {"_ARGCOMPLETE": "1", "_ARGCOMPLETE_SUPPRESS_SPACE": "1"}).items():
        monkeypatch.setenv(name, value)
    # argcomplete would write to descriptors 8 and 9, which are pytest's here, and end the process.
    finder = argcomplete.CompletionFinder
    contained = partialmethod(finder.__call__, exit_method=sys.exit, output_stream=answer)
    monkeypatch.setattr(finder, "__call__", contained)
    monkeypatch.setattr(finder, "_init_debug_stream", lambda _: None)
    with pytest.raises(SystemExit):
        main([])
    assert sorted(filter(None, answer.getvalue().split("\v"))) == expected


@pytest.mark.slow
@pytest.mark.parametrize("shell", [["bash", "--norc"], ["zsh", "-f"]], ids=lambda shell: shell[0])
def test_tab_completes_in_a_real_shell(tmp_path, shell):
    if not shutil.which(shell[0]):
        pytest.skip(f"needs {shell[0]}")
    (tmp_path / "my recipe.yaml").touch()
    with terminal(shell, tmp_path) as (converse, _):
        converse(f'eval "$(monarch-slurm completion {shell[0]})"; echo $((6*7))ok\n', "42ok")
        converse(
            "monarch-slurm subm\t--dry\tmy\ttra\tprec\tb\tdata.files=my\t\x01printf '<%s>' \n",
            "<submit><--dry-run><my recipe.yaml><train.precision=bf16><data.files=my recipe.yaml>",
        )
