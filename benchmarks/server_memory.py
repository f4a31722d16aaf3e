"""The server's memory with many uploads at once, and over many rounds with churn.

    python benchmarks/server_memory.py

The server is a process of its own with a 20 MB model. The clients speak the real protocol and
send the model straight back, so that all upload at the same moment.
"""

import random
import threading
import time

import psutil

import echo

PARAMETERS = 5_000_000


def measure(clients, rounds, churn=0.0):
    """The server's peak resident memory in each round, in MB, sampled every 5 ms."""
    peaks, now, done = {}, {"round": 0}, threading.Event()
    with echo.server(PARAMETERS, clients, rounds) as server:

        def watch():
            process = psutil.Process(server.pid)
            while not done.wait(0.005):
                number = now["round"]
                peaks[number] = max(peaks.get(number, 0), process.memory_info().rss / 1e6)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        echo.take_part(server, clients, lambda number: now.update(round=number), churn)
        done.set()
        watcher.join()
    return [peaks[number] for number in range(1, rounds + 1)]


def main():
    random.seed(0)
    few, many = (max(measure(clients, rounds=5)) for clients in (4, 64))
    print(f"4 clients: {few:.0f} MB. 64 clients: {many:.0f} MB. Difference: {many - few:.0f} MB.")
    began = time.monotonic()
    peaks = measure(4, rounds=500, churn=0.1)
    print(f"500 rounds, a tenth of the uploads cut off ({time.monotonic() - began:.0f} s):")
    for start in range(0, 500, 100):
        print(f"  rounds {start + 1}-{start + 100}: peak {max(peaks[start : start + 100]):.0f} MB")


if __name__ == "__main__":
    main()
