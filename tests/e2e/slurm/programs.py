"""A program that costs next to nothing, for tests in which training is beside the point."""

PROGRAM = """
import os, pathlib, time
here = pathlib.Path({folder!r})
(here / f"began-{{os.environ.get('SLURM_RESTART_COUNT', 0)}}").touch()
while not (here / "released").exists():
    time.sleep(0.05)
"""


def waiting_program(job):
    (program := job.folder / "program.py").write_text(PROGRAM.format(folder=str(job.folder)))
    return f"run.program={program}"
