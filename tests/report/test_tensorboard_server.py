import json
import re
import signal
import socket
import urllib.error
import urllib.request

import psutil
import pytest

from monarch_slurm.rundir.tfevents import EventWriter
from tests.support.run_directories import Campaign
from tests.support.runs import wait_until
from tests.support.terminal import OURS, terminal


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
