"""A hub and two spokes: strangers on their ports, flat memory, and a lost host."""

import textwrap

import pytest

from tests.actor.actors import run_program

NETWORK = """
import gc, pickle, random, socket, subprocess, psutil
from monarch_slurm.actor.network import Hub
hub = Hub("127.0.0.1", "hub", 2, heartbeat_timeout=float(os.environ.get("PATIENCE", 100)))
SPOKE = '''
import os, pickle, sys
from monarch_slurm.actor.host.process import ProcSettings
from monarch_slurm.actor.network import Spoke
invitation, rank = pickle.load(sys.stdin.buffer)
Spoke(invitation, rank, f"node{rank}", "127.0.0.1", ProcSettings()).serve(100)
os._exit(0)
'''
spokes = [subprocess.Popen([sys.executable, "-c", SPOKE], stdin=subprocess.PIPE) for _ in range(2)]
for rank, spoke in enumerate(spokes):
    spoke.stdin.write(pickle.dumps((hub.connection_info, rank)))
    spoke.stdin.close()
while hub.missing():
    time.sleep(0.05)
actors = all_hosts().spawn_procs({"gpus": 2}).spawn("notebook", Notebook)
actors.initialized.get()
"""


def run_on_two_hosts(folder, code):
    result = run_program(folder, f"{NETWORK}{textwrap.dedent(code)}\nhub.close()\nos._exit(0)")
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.mark.slow
def test_strangers_are_dropped_and_counted_and_nothing_of_theirs_is_unpickled(tmp_path):
    trap = tmp_path / "unpickled"
    run_on_two_hosts(
        tmp_path,
        f"""
        from torch.distributed import TCPStore
        from monarch_slurm.actor.transport.store import Signer

        class Trap:
            def __reduce__(self):
                return os.mkdir, ({str(trap)!r},)

        bait, key = pickle.dumps(Trap()), bytes.fromhex(hub.connection_info.key)
        [altered] = Signer(key, 1).seal(0, bait[:-1] + b"!")
        frames = [bait, altered[:-1] + b".", *Signer(b"guess", 1).seal(0, bait)]
        frames += [*Signer(key, 1).seal(2, bait), *Signer(key, 1).seal(0, bait)]
        store = TCPStore("127.0.0.1", hub.connection_info.port)
        for frame in frames:
            store.queue_push(Signer(key, 0).inbox(0), frame)
        noise = random.Random(0)
        for listening in psutil.Process().net_connections():
            if listening.status == "LISTEN":
                assert listening.laddr.ip == "127.0.0.1"
                for size in (1, 100, 10_000):
                    with socket.create_connection(listening.laddr) as stranger:
                        stranger.sendall(noise.randbytes(size) + bait)
        expected = {{
            "bad signature": 3, "wrong recipient": 1, "out of sequence": 1,
            "failed authentication": 3,
        }}
        deadline = time.monotonic() + 60
        while dropped_messages() != expected:
            assert time.monotonic() < deadline, dropped_messages()
            time.sleep(0.05)
        assert actors.run.call(lambda _: bytes(100_000)).get(60).values() == [bytes(100_000)] * 4
        """,
    )
    assert not trap.exists()


@pytest.mark.slow
def test_large_values_pass_the_store_by_in_order_and_calls_leave_nothing_behind(tmp_path):
    run_on_two_hosts(
        tmp_path,
        """
        from monarch_slurm.actor.transport import store as signing
        signed, seal = [], signing.Signer.seal
        signing.Signer.seal = lambda s, to, body: signed.append(len(body)) or seal(s, to, body)
        big = os.urandom(20_000_000)
        for value in (big, 1, big, 2):
            actors.note.broadcast(value)
        far = actors.slice(hosts=1, gpus=1)
        fetch = lambda _: far.notes_taken.call_one().get()
        assert actors.slice(hosts=0, gpus=0).run.call_one(fetch).get() == [None, big, 1, big, 2]
        assert max(signed) < 10_000
        signing.Signer.seal = seal

        def footprint():
            for _ in range(1000):
                port, receiver = Channel.open()
                actors.run.call(lambda _: port.send(1)).get()
            gc.collect()
            return hub.store.num_keys(), len(gc.get_objects()), psutil.Process().num_fds()

        before, after = footprint(), footprint()
        assert after[0] == before[0] and after[1] < before[1] + 200 and after[2] <= before[2]
        """,
    )


@pytest.mark.slow
def test_a_frozen_host_fails_its_calls_and_the_rest_work_on(tmp_path, monkeypatch):
    monkeypatch.setenv("PATIENCE", "6")
    run_on_two_hosts(
        tmp_path,
        """
        import queue, signal, monarch_slurm.actor
        faults = queue.Queue()
        monarch_slurm.actor.unhandled_fault_hook = faults.put
        far, near = actors.slice(hosts=1, gpus=0), actors.slice(hosts=0, gpus=0)
        spokes[1].send_signal(signal.SIGSTOP)
        try:
            indirect = near.run.call_one(lambda _: far.note.call_one(1).exception())
            assert "node1 was lost" in str(actors.note.call(bytes(100_000)).exception(60))
            assert isinstance(indirect.get(60), SupervisionError)
            failure = faults.get(timeout=60)
            assert (failure.ranks, failure.host, failure.host_lost) == ((2, 3), "node1", True)
            assert len(actors.slice(hosts=0).note.call(1).get(60)) == 2
            try:
                respawn(actors)
                assert False
            except SupervisionError:
                assert faults.empty()
        finally:
            spokes[1].kill()
        """,
    )
