from monarch_slurm.doctor import findings


def test_the_report_says_each_thing_once_and_ends_with_the_worst():
    found = [findings.broken("gpus", "it is gone", "Find it.", f"n{index}") for index in range(10)]
    found = findings.merged([*found, findings.ok("storage", "there is room")])
    assert findings.as_text(found).splitlines() == [
        "ok       storage     there is room",
        "",
        "BROKEN   gpus        n0, n1, n2, n3, n4, n5, n6, n7 and 2 more: it is gone",
        "                Fix: Find it.",
        "",
        "1 broken, 0 warning(s). Bad nodes: n0,n1,n2,n3,n4,n5,n6,n7,n8,n9",
    ]
