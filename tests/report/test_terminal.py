"""What needs a real terminal, shell or server."""

import contextlib
import io
import json
import os
import pty
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from functools import partialmethod
from pathlib import Path

import argcomplete
import psutil
import pytest

from monarch_slurm.cli import main
from monarch_slurm.rundir.tfevents import EventWriter
from tests.support.campaigns import Campaign
from tests.support.runs import wait_until

OURS = [sys.executable, "-m", "monarch_slurm"]


@contextlib.contextmanager
def terminal(command, folder):
    """Yields a function that types, and waits for an answer."""
    ours, theirs = pty.openpty()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "TERM": "xterm", "HOME": str(folder), "COLUMNS": "200"}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    # A suite that runs in the background ignores Ctrl-C, and would pass that on.
    command = ["env", "--default-signal=INT", *command]
    process = subprocess.Popen(["setsid", "--ctty", *command], env=env, cwd=folder, **streams)

    def converse(keys, answer):
        os.write(ours, keys.encode())
        heard, deadline = b"", time.monotonic() + 60
        while answer.encode() not in heard:
            assert select.select([ours], [], [], max(deadline - time.monotonic(), 0))[0], heard
            heard += os.read(ours, 4096)
        return heard.decode()

    try:
        yield converse, process
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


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


@pytest.mark.slow
def test_a_watch_gives_the_terminal_back(campaign, tmp_path):
    campaign.now = time.time() + 1000  # so that it is never silent
    campaign.train(10)
    watch, leaving = [*OURS, "status", "--watch", str(campaign.rundir)], "\x1b[?25h\x1b[?1049l"
    with terminal(watch, tmp_path) as (converse, process):
        assert "\x1b[?1049h" in converse("", "step 10 of 1000")
        converse("\x03", leaving)
        assert process.wait(60) == 128 + signal.SIGINT
    with terminal(watch, tmp_path) as (converse, process):
        converse("", "demo: running")
        process.send_signal(signal.SIGTSTP)
        converse("", leaving)
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        process.send_signal(signal.SIGCONT)
        converse("", "\x1b[?1049h")
        campaign.fail(detail="It broke.")
        converse("", "It broke.")
        campaign.finish()
        assert leaving in converse("", "state            completed")
        assert process.wait(60) == 0


@pytest.mark.slow
def test_tensorboard_serves_a_folder_of_runs_to_its_own_user_only(tmp_path, say):
    assert "neither a run" in say("tensorboard", tmp_path, exits=2)
    for name in ("a", "b ü"):
        curves = EventWriter(Campaign(tmp_path / name).rundir.tensorboard, 1, 0)
        curves.add(1, {"train/loss": 2.0})
        curves.close()
    with terminal([*OURS, "tensorboard", str(tmp_path)], tmp_path) as (converse, process):
        said = converse("", f"@{socket.gethostname()}")
        port = re.search(r"ssh -N -L (\d+):127.0.0.1:\1 ", said)[1]
        get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
        runs = {"a/tensorboard", "b ü/tensorboard"}
        address = re.search(rf"http://127.0.0.1:{port}/\S*", said)[0]
        wait_until(lambda: {*json.load(get(f"{address}data/runs"))} == runs, 60)
        for path in ("", "data/runs"):  # all that another user of the machine can guess
            with pytest.raises(urllib.error.HTTPError, match="404"):
                get(f"http://127.0.0.1:{port}/{path}")
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
        sockets = [found for member in family for found in member.net_connections()]
        assert {tuple(found.laddr) for found in sockets} == {("127.0.0.1", int(port))}
        converse("\x03", "")
        assert process.wait(60) == 128 + signal.SIGINT
