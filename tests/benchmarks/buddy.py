"""The rate of a snapshot's copy to its buddy, beside a bare socket between the same processes.

python -m tests.benchmarks.buddy [--gigabytes 1.2] [--rounds 7] [--links 4 --megabits 1000]

It needs root, as the two hosts are network namespaces. The bare socket is already connected, and
moves the same bytes in one call into memory that it has used before. With `--megabits`, each link
is limited to that rate, which shows what several interfaces add to the one of the bare socket.
"""

import argparse
import hashlib
import mmap
import os
import socket
import statistics
import sys
import time

from monarch_slurm.actor import run_on_host
from tests.support.buddies import ADDRESS, buddy_host, held_digest, here
from tests.support.runs import isolate


def receive_bare(port, size):
    memory = memoryview(mmap.mmap(-1, size))
    with socket.create_connection((ADDRESS, port)) as connection:
        while connection.recv(1):
            rest = memory
            while rest:
                rest = rest[connection.recv_into(rest, 0, socket.MSG_WAITALL) :]
            connection.sendall(b"y")


def send_bare(connection, memory):
    connection.sendall(b"y")
    connection.sendall(memory)
    assert connection.recv(1)


def seconds_of(work, *arguments):
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def measure(buddy, size, rounds):
    memory, noise = buddy.open_slot(size), os.urandom(2**20 + 1)
    while memory.tell() < size:
        memory.write(noise[: size - memory.tell()])
    with socket.create_server((ADDRESS, 0)) as listener:
        run_on_host(buddy.host, receive_bare, listener.getsockname()[1], size)
        connection = listener.accept()[0]
    first, *times = [
        (seconds_of(buddy.copy, step), seconds_of(send_bare, connection, memory))
        for step in range(rounds + 1)
    ]
    assert buddy.call(held_digest) == hashlib.sha1(memory).hexdigest(), "the copy differs"
    ours, bare = (size / 1e9 / statistics.median(column) for column in zip(*times, strict=True))
    ratios = sorted(theirs / own for own, theirs in times)
    print(
        f"{size / 1e9:.2f} GB: a buddy's copy {ours:.2f} GB/s, a bare socket {bare:.2f} GB/s; "
        f"ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}). Into memory "
        f"that is new to both, the ratio is {first[1] / first[0]:.2f}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1.2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--links", type=int, default=1)
    parser.add_argument("--megabits", type=int)
    arguments = parser.parse_args()
    isolate()
    with buddy_host(arguments.links) as buddy:
        for link in range(arguments.links) if arguments.megabits else ():
            limit = f"rate {arguments.megabits}mbit burst 2mb latency 50ms"
            here(f"tc qdisc add dev hsn{link} root tbf {limit}")
        measure(buddy, int(arguments.gigabytes * 1e9), arguments.rounds)
    sys.stdout.flush()
    os._exit(0)  # the hub would wait for its spoke


if __name__ == "__main__":
    main()
