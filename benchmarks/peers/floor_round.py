"""The floor: each site fetches and returns a model's bytes over bare TCP, and nothing else."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.peers.measuring import HOST, measure


def fill(link, array):
    view = array.data.cast("B")
    while view:
        view = view[link.recv_into(view) :]


def serve(port, sites, stopwatch):
    with socket.create_server((HOST, port)) as listener:
        stopwatch.listening()
        links = [listener.accept()[0] for _ in range(sites)]
    # It does no arithmetic, so what comes back must be what was sent: the final value.
    model = np.full(stopwatch.parameters, stopwatch.rounds + 1, np.float32)
    echoes = [np.zeros_like(model) for _ in links]

    def exchange(link, echo):
        link.sendall(model)
        fill(link, echo)

    with ThreadPoolExecutor(sites) as threads:
        while True:
            list(threads.map(exchange, links, echoes))
            stopwatch.round_ended(lambda: echoes[-1:])


def take_part(port, index):
    model = np.zeros(int(sys.argv[1]), np.float32)
    with socket.create_connection((HOST, port)) as link:
        while True:
            fill(link, model)
            link.sendall(model)


if __name__ == "__main__":
    measure(serve, take_part)
