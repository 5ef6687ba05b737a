from rich.table import Column

from monarch_slurm.report.format import format_table


def test_a_table_is_plain_unwrapped_text_whatever_the_terminal(monkeypatch):
    for name, value in {"COLUMNS": "20", "FORCE_COLOR": "1", "TERM": "dumb"}.items():
        monkeypatch.setenv(name, value)
    note = "[bold]a[/bold] [/] :smile: " + "word " * 60 + "end"
    columns = [Column("run", min_width=6), Column("step", justify="right"), "note"]
    assert format_table(columns, [["名前", "7", note], ["b", "12345", ""]]).splitlines() == [
        "run      step  note",
        f"名前        7  {note}",
        "b       12345",
    ]
