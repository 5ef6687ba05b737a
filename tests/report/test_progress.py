import sys

import pytest

from monarch_slurm.report.progress import ProgressPrinter

DETAIL = "[bold]It[/bold] [/] :smile:\tbroke" + " badly" * 40


@pytest.mark.parametrize("is_terminal", [False, True])
def test_events_are_printed_as_they_are_beside_the_progress(
    campaign, capsys, monkeypatch, is_terminal
):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    printer = ProgressPrinter(campaign.rundir, 0)
    campaign.train(10)
    printer.update()
    campaign.fail(detail=DETAIL)
    printer.update()
    campaign.train(990)
    campaign.finish()
    printer.update()
    printed = capsys.readouterr().out
    assert f"Failure after step 10: {DETAIL}\n" in printed
    assert "1000/1000" in printed and "loss 2.5000" in printed
    assert printed.endswith("Run completed.\n")
    assert ("\x1b" in printed) == is_terminal
