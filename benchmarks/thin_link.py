"""Rounds with each compression, where each site's link carries 50 Mbit/s either way."""

import socket
import threading
import time
from contextlib import suppress

from benchmarks.rounds import measure

BYTES_A_SECOND = 50e6 / 8
PARAMETERS, SITES, ROUNDS = 2_500_000, 4, 2
CASES = {
    "plain": {},
    "bfloat16 up": {"compression": "bfloat16"},
    "int8 up": {"compression": "int8"},
    "top 1% up": {"compression": "top_k"},
    "int8 both ways": {"compression": "int8", "download_compression": "int8"},
    "top 1% up, int8 down": {"compression": "top_k", "download_compression": "int8"},
}


def pump(source, sink):
    free_at = 0.0
    with suppress(OSError), source:
        while data := source.recv(1 << 16):
            # Oversleeping is made up for, but an idle link saves up no more than 5 ms.
            free_at = max(free_at, time.monotonic() - 0.005) + len(data) / BYTES_A_SECOND
            time.sleep(max(free_at - time.monotonic(), 0))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


def thin_link_to(port):
    """The URL of a relay on loopback. A site's transfers all take one connection at a time."""
    listener = socket.create_server(("127.0.0.1", 0))

    def relay():
        while True:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, sink in (ends, ends[::-1]):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=pump, args=(source, sink), daemon=True).start()

    threading.Thread(target=relay, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def main():
    print("| compression | MB up, a site | MB down, a site | seconds a round |")
    for name, aggregate in CASES.items():
        result = measure(PARAMETERS, SITES, ROUNDS, aggregate=aggregate, via=thin_link_to)
        up, down = (result[key] / SITES / 1e6 for key in ("bytes_up", "bytes_down"))
        print(f"| {name} | {up:.3g} | {down:.3g} | {result['seconds_per_round']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
