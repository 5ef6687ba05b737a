"""Output is tagged by rank, and identical lines are folded."""

from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.actor.host.output import LineFolder
from tests.actor.actors import run_program


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"))))
def test_folding_keeps_every_ranks_lines_in_their_order(printed):
    folded = []
    folder = LineFolder(folded.extend)
    folder.window = 100
    for rank, text in printed:
        folder.add(("rank", 1, text, [rank]))
    folder.flush()
    for rank in range(4):
        shown = [text for _, _, text, ranks in folded if rank in ranks]
        assert shown == [text for writer, text in printed if writer == rank]


def test_output_is_tagged_and_folded(tmp_path):
    result = run_program(
        tmp_path,
        """
        import asyncio
        procs = this_host().spawn_procs({"gpus": 3})
        asyncio.run(procs.logging_option(True, aggregate_window_sec=100))
        actors = procs.spawn("talkers", Notebook)
        actors.run.call(lambda _: print("same")).get()
        actors.slice(gpus=2).run.call(lambda _: os.write(1, b"10%\\r100%\\n\\xff no newline")).get()
        actors.slice(gpus=1).run.call(lambda self: self.logger.info("logged")).get()
        """,
    )
    assert result.stdout == "[ranks 0-2] same\n[rank 2] 100%\n[rank 2] \ufffd no newline\n"
    assert result.stderr.startswith("[rank 1] [actor=talkers")
