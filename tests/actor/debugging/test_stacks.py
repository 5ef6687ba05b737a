"""Stack dumps of a running program."""

import pytest

from tests.actor.actors import start_program
from tests.support.runs import cli, wait_until


@pytest.mark.slow
def test_stacks_are_grouped_and_show_even_a_rank_that_holds_the_gil(tmp_path):
    code = """
        import ctypes, signal
        def wander(_):
            print("in place")
            if current_rank().rank == 1:
                while True: ctypes.PyDLL(None).sleep(200)
            if current_rank().rank == 4:
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(200)
        actors = this_host().spawn_procs({"gpus": 5}).spawn("stuck", Notebook)
        actors.initialized.get()
        print("ready")
        actors.run.call(wander).get()
        """
    with start_program(tmp_path, code) as program:
        try:
            program.stdout.readline()
            wanted = ["ranks 0,2-3 on", "time.sleep(200)", "rank 1 on", "PyDLL", "as stopped"]
            wait_until(lambda: all(map(cli("stacks", program.pid).stdout.__contains__, wanted)), 60)
        finally:
            program.kill()
    assert cli("stacks", program.pid).returncode == 2
