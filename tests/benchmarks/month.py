"""A simulation: goodput over a month at Llama 3's failure rate, with and without each rung.

The real policy makes every decision. What faults and recoveries cost is assumed, in `Assumed`.
"""

import argparse
import dataclasses
import statistics
from collections import Counter
from dataclasses import replace

from tests.benchmarks.replay import Assumed, Ladder, Replay, draw_faults

WITHOUT = {
    "the whole ladder": {},
    "without snapshots": {"snapshots": False},
    "without spares": {"spares": False},
    "without shrink": {"shrink": False},
    "without spares or shrink": {"spares": False, "shrink": False},
    "without takeover": {"takeover": False},
    "without restarts": {"restarts": False},
}
REQUEUE_ALONE = Ladder(**{field.name: False for field in dataclasses.fields(Ladder)})


def replay_all(assumed, ladder, months):
    return [Replay(assumed, ladder).run(faults) for faults in months]


def summary(replays):
    figures = [replay.goodput for replay in replays]
    return f"{statistics.mean(figures):.3f} ({min(figures):.3f} to {max(figures):.3f})"


def details(replays):
    seconds = sum((replay.seconds for replay in replays), Counter())
    actions = sum((replay.actions for replay in replays), Counter())
    shares = (f"{name} {part / seconds.total():.1%}" for name, part in seconds.most_common())
    counts = (f"{name} {count / len(replays):.1f}" for name, count in actions.most_common())
    return f"time: {', '.join(shares)}\n  in a month: {', '.join(counts)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--details", action="store_true", help="where the time went")
    for field in dataclasses.fields(Assumed):
        option = "--" + field.name.replace("_", "-")
        parser.add_argument(option, type=field.type, default=field.default, metavar=field.default)
    options = vars(parser.parse_args())
    seeds, is_detailed = range(options.pop("seeds")), options.pop("details")
    assumed = Assumed(**options)
    months = [draw_faults(assumed, seed) for seed in seeds]
    print(f"Simulated, with {statistics.mean(map(len, months)):.0f} faults a month.\n")
    print("| goodput | with replica recovery | without it |\n|---|---|---|")
    results = {}
    for name, changes in WITHOUT.items():
        for scope in ("replica", "job"):
            ladder = replace(Ladder(replicas=scope == "replica"), **changes)
            results[name, scope] = replay_all(assumed, ladder, months)
        print(f"| {name} | {summary(results[name, 'replica'])} | {summary(results[name, 'job'])} |")
    alone = results["requeue alone", "job"] = replay_all(assumed, REQUEUE_ALONE, months)
    print(f"| requeue alone | | {summary(alone)} |")
    if is_detailed:
        for (name, scope), replays in results.items():
            print(f"\n{name}, scope {scope}\n  {details(replays)}")


if __name__ == "__main__":
    main()
