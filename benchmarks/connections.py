"""A round's time for each client, with 100 and with 1,000 connections that reply at once.

    python benchmarks/connections.py [CLIENTS ...]

The model has 10,000 weights, so that it is the connections that are measured and not the bytes.
The last line is the server's processor time for each update of a model as large as `small-cnn`.
"""

import itertools
import resource
import statistics
import sys
import time

import psutil

import echo


def processor_time(server):
    return sum(server.cpu_times()[:2])


def for_each_client(weights, clients, clock):
    """Milliseconds on a clock that is read at the start of each round, given the server."""
    starts = {}
    with echo.server(weights, clients, rounds=7) as echoing:
        server = psutil.Process(echoing.pid)

        def note_start(number):
            if number not in starts:  # Every client calls this, and reading a clock can be slow.
                starts[number] = clock(server)

        echo.take_part(echoing, clients, note_start)
    times = [1000 * (end - start) / clients for start, end in itertools.pairwise(starts.values())]
    return f"{statistics.median(times):.2f} ms for each ({min(times):.2f} to {max(times):.2f})"


def main():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_240), most))
    for clients in map(int, sys.argv[1:] or (100, 1000)):
        print(f"{clients:,} clients: {for_each_client(9000, clients, lambda _: time.monotonic())}.")
    print(f"Updates of 2.2 MB, in the server: {for_each_client(545_000, 100, processor_time)}.")


if __name__ == "__main__":
    main()
