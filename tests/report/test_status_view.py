import signal
import time

import psutil
import pytest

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
