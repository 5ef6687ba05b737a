import html
import json
import os
import re
import shutil
import subprocess

import pytest

from monarch_slurm.report.analysis import RunAnalysis, advise
from monarch_slurm.report.html_report import downsample
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.rundir.tfevents import EventWriter, read_series
from tests.support.run_directories import Campaign, long_campaign

MARKUP = "</title></pre></svg><b id=theirs>&amp;"


def overrides(campaign):
    return [advice.override for advice in advise(RunAnalysis.of(campaign.finish()))]


def started(path, **options):
    (campaign := Campaign(path, **options)).start_job()
    return campaign


def test_the_gpu_hours_are_those_of_the_nodes_that_were_held(tmp_path):
    campaign = started(tmp_path, nodes=3, spares=1)
    campaign.train(3600, save_every=1000, stall=12)
    campaign.fail("node_lost", answer="spare", source="disk")
    campaign.train(600)
    survey = RunAnalysis.of(campaign.finish())
    seconds = {"training": 3600, "saving": 36, "redone": 600, "detection": 0, "recovery": 10}
    expected = {name: 24 * spent / 3600 for name, spent in seconds.items()}
    expected |= {"startup": 32 * 30 / 3600, "idle": 8 * sum(seconds.values()) / 3600}
    assert (survey.unit, survey.hours()) == ("GPU", pytest.approx(expected))
    assert [(fault.host, fault.cause) for fault in survey.faults] == [("n0", "node_lost")]


@pytest.mark.parametrize(
    ("save_every", "source", "advised"),
    [(4000, "disk", 370), (400, "disk", None), (4000, "memory", None), (40, "memory", 940)],
)
def test_the_interval_follows_from_what_saves_and_faults_cost(
    tmp_path, save_every, source, advised
):
    campaign = started(tmp_path, nodes=5)
    for seat in range(5):
        campaign.train(7000, save_every, stall=10)
        campaign.fail(seat=seat, source=source)
    campaign.train(0)
    expected = f"checkpoint.every_seconds={advised} checkpoint.every_steps=null"
    assert overrides(campaign) == [expected] * bool(advised)


@pytest.mark.parametrize(
    ("nodes", "spares", "answer", "expected"),
    [
        (64, 0, "requeue", ["cluster.spare_nodes=1"]),
        (4, 0, "requeue", []),
        (64, 8, "spare", ["cluster.spare_nodes=2"]),
        (64, 2, "spare", []),
    ],
)
def test_spares_are_advised_where_they_pay(tmp_path, nodes, spares, answer, expected):
    campaign = started(tmp_path, nodes=nodes, spares=spares)
    campaign.train(100_000)
    campaign.fail("node_lost", answer=answer)
    assert [override for override in overrides(campaign) if override] == expected


def test_only_nodes_with_troubles_of_their_own_are_reported(tmp_path):
    campaign = started(tmp_path, nodes=4)
    for cause, seat in [*[("exception", 0)] * 5, ("hang", 1), ("gpu_fault", 2), ("node_lost", 2)]:
        campaign.fail(cause, seat)
    campaign.tell(events.NodeAiling, node=3, host="n3", reason="errors")
    [advice] = advise(RunAnalysis.of(campaign.finish()))
    assert advice.items == ["n2: GPU fault (1), lost (1)", "n3: GPU errors (1)"]
    assert advice.override == "slurm.extra.exclude=n2"


def test_curves_are_read_as_written_and_keep_their_spikes(tmp_path):
    curves = EventWriter(tmp_path, 1, 0)
    for step in [*range(1, 80), *range(50, 101)]:
        curves.add(step, {"train/loss": {33: 9.0, 34: float("nan")}.get(step, 1.0), "other": 5})
    curves.close()
    with next(tmp_path.iterdir()).open("ab") as file:
        file.write(b"\x40" + bytes(11) + b"torn")
    loss = read_series(tmp_path, ["train/loss"])["train/loss"]
    assert [*loss.steps] == [step for step in range(1, 101) if step != 34]
    assert [bucket.high for bucket in downsample(loss.steps, loss.values, 4)] == [1, 9, 1, 1]


def test_runs_with_little_to_show_have_a_report(tmp_path, say):
    (empty := RunDir(tmp_path / "empty")).create()
    (queued := Campaign(tmp_path / "queued", steps=0)).finish("cancelled")
    (script := Campaign(tmp_path / "script", steps=0)).start_job(job_id=None)
    script.start_workers("disk", guest="script")
    for rundir, words in (
        (empty, "No workers have started"),
        (queued.rundir, "The run has used none"),
        (script.rundir, "Nothing in this run&#39;s figures"),
    ):
        assert str(rundir.report) in say("report", rundir)
        assert words in rundir.report.read_text()


# The page forbids scripts, so another looks at it through frames of two widths.
PROBE = """<body><iframe width=340 src=run/report.html></iframe>
<iframe width=1200 src=run/report.html></iframe><pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page, contentWindow: view}) => {
    const boxes = what => [...page.querySelectorAll(what)].map(e => e.getBoundingClientRect());
    const width = page.documentElement.clientWidth, body = view.getComputedStyle(page.body);
    return {
      title: page.querySelector("h1").textContent, error: page.querySelector("pre").textContent,
      theirs: !!page.getElementById("theirs"), loads: view.performance.getEntriesByType("resource"),
      overflow: page.documentElement.scrollWidth - width,
      cut_labels: boxes("text").filter(box => box.left < 0 || box.right > width).length,
      label_height: Math.min(...boxes("text").map(box => box.height)),
      curves: boxes("polyline").map(box => box.width / width), faults: boxes(".fault").length,
      colors: [body.color, body.backgroundColor].map(color => +color.match(/\\d+/)[0]),
    };
  }));
</script>"""


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", pytest.param("dark", marks=pytest.mark.long)])
def test_the_page_in_a_browser(tmp_path, say, scheme):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    campaign = long_campaign(tmp_path / "run", 50_000, nodes=1024, name=MARKUP)
    campaign.fail(detail=MARKUP, answer=None)
    campaign.write_curves()
    say("report", campaign.finish("failed", MARKUP + "x" * 300))
    assert campaign.rundir.report.stat().st_size < 200_000
    (probe := tmp_path / "probe.html").write_text(PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    flags += f" blink-settings=preferredColorScheme={int(scheme == 'light')}"
    command = [browser, *(f"--{flag}" for flag in flags.split())]
    command += [f"--user-data-dir={tmp_path / 'profile'}", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True).stdout
    for seen in json.loads(html.unescape(re.search("<pre>(.*?)</pre>", dom)[1])):
        assert (seen["title"], seen["error"]) == (MARKUP, MARKUP + "x" * 300)
        assert not (seen["theirs"] or seen["loads"] or seen["overflow"] or seen["cut_labels"]), seen
        assert seen["label_height"] >= 12 and seen["faults"] == 20
        assert len(seen["curves"]) == 2 and min(seen["curves"]) > 0.6
        ink, paper = seen["colors"]
        assert (paper - ink if scheme == "light" else ink - paper) > 200


def test_names_and_errors_stay_text_in_the_page(tmp_path, say):
    campaign = started(tmp_path, name=MARKUP)
    campaign.tell(events.NodeAiling, node=1, host=MARKUP, reason=MARKUP)
    say("report", campaign.finish("failed", f"{{{{ 6 * 7 }}}}\x1b[2J{MARKUP}"))
    page = campaign.rundir.report.read_text()
    assert "<b id=theirs>" not in page
    assert f"<pre>{{{{ 6 * 7 }}}}{MARKUP}</pre>" in html.unescape(page)
