"""Whether a SIGTERM has reached a handler of the script, so that its exit is no completion."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.runs import REPOSITORY

PRELUDE = """
import asyncio, os, signal
from monarch_slurm.actor.host.linux import ignore_signal
from monarch_slurm.worker.signals import take_handled_sigterm, watch_for_sigterm

def terminate():
    os.kill(os.getpid(), signal.SIGTERM)

signal.signal(signal.SIGTERM, ignore_signal)
watch_for_sigterm()
"""

HANDLED = {
    "the old handler is put back": """
        old = signal.signal(signal.SIGTERM, print)
        assert signal.getsignal(signal.SIGTERM) is print
        terminate()
        assert signal.signal(signal.SIGTERM, old) is print
        terminate()
        """,
    "the handler calls the old one, and is removed": """
        old = signal.signal(signal.SIGTERM, lambda *details: old(*details))
        terminate()
        signal.signal(signal.SIGTERM, old)
        """,
    "asyncio has the handler": """
        async def main():
            asked = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asked.set)
            terminate()
            await asked.wait()
        asyncio.run(main())
        """,
}
IGNORED = {
    "the handler is installed later": """
        terminate()
        signal.signal(signal.SIGTERM, print)
        """,
    "the handler was removed before": """
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        terminate()
        """,
}


@pytest.mark.parametrize("case", HANDLED | IGNORED)
def test_a_sigterm_counts_if_it_reached_a_handler_of_the_script(case):
    code = PRELUDE + textwrap.dedent((HANDLED | IGNORED)[case])
    code += "print(take_handled_sigterm(), take_handled_sigterm())"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=REPOSITORY, capture_output=True, text=True, timeout=60
    )
    assert result.stdout.endswith(f"{case in HANDLED} False\n"), result.stdout + result.stderr
