import re
import sys

import pytest

from monarch_slurm.report.progress import ProgressPrinter
from monarch_slurm.rundir import Progress
from monarch_slurm.rundir.logs import printable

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


@pytest.mark.parametrize("columns", [80, 45])
def test_a_narrow_terminal_keeps_the_step_and_the_time_left(campaign, capsys, monkeypatch, columns):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    printer = ProgressPrinter(campaign.rundir, 0)
    for step in (100, 101, 102):
        campaign.rundir.write_progress(Progress(step=step, loss=2.5, validation_loss=2.75))
        printer.update()
    bar = printable(capsys.readouterr().out).splitlines()[-1]
    campaign.finish()
    printer.update()
    assert re.search(r"10% .* 102/1000, [\d.]+ \w+ left", bar) and len(bar) <= columns
    assert ("loss 2.5000, validation 2.7500" in bar) == (columns == 80)
    assert bar.endswith("...")
