import tracemalloc

from monarch_slurm.report.log_view import LogView
from monarch_slurm.rundir import events
from monarch_slurm.rundir.logs import GrowingLog, rotated_path


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def test_a_followed_log_loses_no_line_to_a_rotation(campaign, say):
    append(log := campaign.rundir.rank_log(3), "one\n")
    campaign.now += 10**7
    campaign.train(1)
    stream = LogView.of(campaign.rundir, 3, None).follow()
    assert next(stream) == "one\n"
    append(log, "two\nthr")
    assert next(stream) == "two\n"
    append(log, "ee\n")
    log.rename(rotated_path(log))
    append(log, "\x1b[2Jfour, in a file that is longer than the first\n")
    campaign.finish()
    assert [*stream] == ["three\n", "four, in a file that is longer than the first\n"]
    assert say("logs", campaign.rundir, "--rank", 3).startswith("one\ntwo\nthree\nfour")


def test_a_huge_log_is_not_read_whole(campaign, say):
    growing = GrowingLog(log := campaign.rundir.rank_log(0))
    with log.open("w") as file:
        file.truncate(2**40)
    append(log, "\nthe end\n")
    campaign.finish()
    assert "the end" in say("logs", campaign.rundir)
    assert "the end" in say("logs", campaign.rundir, "--host", "n0", "--follow")
    tracemalloc.start()
    added = growing.new_lines()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert added.endswith("bytes are not shown]\n\nthe end\n") and peak < 2**27


def test_a_host_has_its_own_ranks_and_events(campaign, say):
    for rank in range(4):
        append(campaign.rundir.rank_log(rank), f"I am rank {rank}\n")
    campaign.fail(seat=0, detail="The first died.")
    campaign.fail("node_lost", seat=1, answer="spare")
    shown = say("logs", campaign.rundir, "--host", "N1.example")
    assert [rank for rank in range(4) if f"I am rank {rank}" in shown] == [2, 3]
    assert "Lost node 1 (n1)" in shown and "The first died." not in shown
    assert "n0, n1, n2" in say("logs", campaign.rundir, "--host", "n7", exits=2)
    assert "Rank 4 has written no log" in say("logs", campaign.rundir, "--rank", 4, "-f", exits=2)


def test_the_first_error_is_that_of_the_latest_launch(campaign, say):
    assert say("logs", campaign.rundir, "--error") == "The run has had no error.\n"
    campaign.fail(detail="Long ago.")
    campaign.finish("stopped")
    campaign.tell(events.Launched, name="demo", steps=1000, host="", pid=0, process_started=0)
    campaign.start_job(job_id=None)
    campaign.fail("exception", seat=1, detail="KeyError: 'first'")
    campaign.fail("exception", seat=0, detail="KeyError: 'second'", answer=None)
    campaign.finish("failed", "Gave up.\nKeyError: 'second'")
    shown = say("logs", campaign.rundir, "--error")
    assert shown.splitlines()[1] == "KeyError: 'first'"
    assert "1 more followed" in shown and "Gave up." in shown and "Long ago" not in shown
    assert "'first'" not in say("logs", campaign.rundir, "--error", "--host", "n0")
