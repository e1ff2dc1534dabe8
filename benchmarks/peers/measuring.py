"""The method that every system is measured by. It runs in the peers' environments too."""

import json
import multiprocessing
import socket
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np

HOST = "127.0.0.1"
TENSORS = 50


def peak_mib(pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def loopback_bytes():
    """All that has crossed the loopback interface, with TCP's own headers."""
    return int(Path("/proc/net/dev").read_text().split("lo:")[1].split()[0])


def is_correct(tensors, parameters, expected):
    # The margin is for rounding in the mean; a lost round is off by 1.0.
    return sum(tensor.size for tensor in tensors) == parameters and all(
        t.dtype == np.float32 and np.allclose(t, expected, rtol=0, atol=0.01) for t in tensors
    )


class Stopwatch:
    """Lives in a peer's server, which tells it when it listens and when each round ends."""

    def __init__(self, pipe, parameters, rounds):
        self.pipe, self.parameters, self.rounds = pipe, parameters, rounds
        self.marks = []

    def listening(self):
        self.pipe.send(None)

    def round_ended(self, read_tensors):
        self.marks.append((time.perf_counter(), loopback_bytes()))
        if len(self.marks) > self.rounds:
            seconds, moved = np.subtract(self.marks[-1], self.marks[0]) / self.rounds
            result = {"seconds_per_round": seconds, "bytes": moved, "server_peak_mib": peak_mib()}
            self.pipe.send((result, is_correct(read_tensors(), self.parameters, self.rounds + 1)))
            self.pipe.recv()  # wait to be ended: shutting down is not measured


def measure(serve, take_part):
    """Run `serve(port, sites, stopwatch)` and the sites; print the result as JSON."""
    parameters, sites, rounds = map(int, sys.argv[1:])
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    spawn = multiprocessing.get_context("spawn")
    pipe, servers_end = spawn.Pipe()
    processes = []

    def start(target, *args):
        processes.append(spawn.Process(target=target, args=args))
        processes[-1].start()

    def receive():
        if pipe not in wait([pipe, *(process.sentinel for process in processes)], timeout=900):
            sys.exit("the server or a site ended early, or the time ran out")
        return pipe.recv()

    try:
        start(serve, port, sites, Stopwatch(servers_end, parameters, rounds))
        receive()
        for index in range(sites):
            start(take_part, port, index)
        result, correct = receive()
        if not correct:
            sys.exit(f"the final model is not {parameters} float32 values of {rounds + 1}")
        print(json.dumps(result | {"site_peak_mib": peak_mib(processes[-1].pid)}))
    finally:
        for process in reversed(processes):
            process.kill()
            process.join()
