import json
import signal
import time

import psutil
import pytest

from monarch_slurm.report.status_view import frame, status_table
from monarch_slurm.run.status import read_status
from tests.support.run_directories import Campaign
from tests.support.runs import wait_until
from tests.support.terminal import OURS, terminal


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


def test_the_health_of_1024_nodes_fits_any_screen(tmp_path, say):
    campaign = Campaign(tmp_path, nodes=1024, name="名前" * 30)
    campaign.start_job(job_id=None)
    campaign.now = time.time() - 10
    campaign.train(10)
    campaign.write_health(n700={"uncorrectable_errors": 2}, n9={"utilization": 3})
    status = read_status(campaign.rundir)
    table = status_table(status)
    assert len(table.splitlines()) < 20
    assert "1024 node(s): 2 uncorrectable error(s), 95% busy, 75% memory, 60 C, 5120.0 kW" in table
    assert "n700: 2 uncorrectable" in table and "n9: 3% busy" in table
    nodes = json.loads(say("status", tmp_path, "--json"))["health"]["nodes"]
    assert (len(nodes), nodes["n700"]["uncorrectable_errors"]) == (1024, 2)
    for columns, height in ((80, 24), (200, 60), (30, 8), (2, 1)):
        lines = frame(status, ["first", "the latest\nand its traceback"], columns, height)
        assert len(lines) <= height
        assert all(len(line.encode("gbk")) < columns for line in lines)  # 2 for a wide letter
        if height >= 24:
            assert lines[-1] == "the latest" and any(line.startswith("n700 ") for line in lines)


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ('{"format": 1, "time": 5, "nodes": {"n0": {"utilization": NaN}}}', "days ago"),
        ('{"format": 1, "time": 5, "nodes": {"n0": null}}', None),
        ('{"format": 1, "ti', None),
    ],
)
def test_old_health_says_so_and_damaged_health_is_left_out(campaign, say, content, shown):
    campaign.rundir.health.write_text(content)
    table = say("status", campaign.rundir)
    assert shown in table if shown else "GPUs" not in table


def test_a_line_that_the_screen_cuts_ends_with_dots(campaign):
    status = read_status(campaign.finish())
    assert frame(status, ["short", "x" * 39, "y" * 40], 40, 24)[-2:] == ["x" * 39, "y" * 36 + "..."]
