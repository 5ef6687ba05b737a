"""A script whose files are edited while it runs, and whose worker is then killed."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.runs import wait_until

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, pathlib, subprocess, sys, time
from multiprocessing import shared_memory

here = pathlib.Path(__file__).parent
starts = json.loads((here / "starts.json").read_text())
child = subprocess.check_output([sys.executable, here / "evaluate.py"], text=True).strip()
seen = {"args": open(sys.argv[2]).read(), "tree": (here / "model.toml").read_text(), "child": child}
seen["live"] = (here / "control.yaml").read_text()
if starts:
    left = json.loads((here / "left.txt").read_text())
    seen["segment"] = os.path.exists(left["segment"])
    command_line = pathlib.Path(f"/proc/{left['daemon']}/cmdline")
    seen["daemon"] = command_line.exists() and bool(command_line.read_bytes())
(here / "starts.json").write_text(json.dumps([*starts, seen]))
if not starts:
    detach = "setsid nohup sleep 600 > /dev/null 2>&1 & echo $!"
    left = {"worker": os.getpid(), "daemon": int(subprocess.check_output(detach, shell=True))}
    segment = shared_memory.SharedMemory(create=True, size=4096)
    (here / "aside.txt").write_text(json.dumps(left | {"segment": f"/dev/shm/{segment.name}"}))
    os.rename(here / "aside.txt", here / "left.txt")
    time.sleep(600)
"""


def test_a_restart_has_the_launchs_files_its_own_output_and_none_of_its_leftovers(experiment):
    (code := experiment.folder / "code").mkdir()
    (code / "train.py").write_text(SCRIPT)
    (code / "starts.json").write_text("[]")
    settings = [experiment.folder / "settings.yaml", code / "model.toml", code / "control.yaml"]

    def write_version(version):
        (code / "evaluate.py").write_text(f"print('{version}')")
        for path in settings:
            path.write_text(version)

    write_version("old")
    experiment.recipe = experiment.folder / "recipe.yaml"
    experiment.recipe.write_text(
        "run: {script: code/train.py, args: -c settings.yaml code/starts.json,\n"
        "      live_files: [code/control.yaml]}\n"
        "cluster: {nodes: 1, procs_per_node: 1, device: cpu}"
    )
    launcher = experiment.start()
    wait_until(lambda: (code / "left.txt").exists() or launcher.poll() is not None)
    assert launcher.poll() is None, experiment.output.read_text()
    left = json.loads((code / "left.txt").read_text())
    assert psutil.pid_exists(left["daemon"]) and Path(left["segment"]).exists()
    write_version("new")
    os.kill(left["worker"], signal.SIGKILL)

    assert launcher.wait(240) == 0, experiment.output.read_text()
    first = {"args": "old", "tree": "old", "child": "old", "live": "old"}
    second = first | {"live": "new", "segment": False, "daemon": False}
    assert json.loads((code / "starts.json").read_text()) == [first, second]
    experiment.assert_nothing_left()
