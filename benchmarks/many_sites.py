"""One real server with many sites: python -m benchmarks.many_sites 10 100 1000.

The sites are threads of this process. They use the daemon's own transport, with tokens and
heartbeats, and answer each round with the same 1 MB update. Another process asks for status.
"""

import argparse
import multiprocessing
import resource
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import urllib3

from benchmarks.peers.measuring import TENSORS, is_correct, peak_mib
from fl_client.transport import Transport
from fl_shared.frames import Frame
from fl_shared.layout import Layout, Spec, Tensor
from fl_shared.link import Link
from fl_shared.messages import Contribution, Join
from tests.harness import Lab

PARAMETERS, ROUNDS = 250_000, 4
STATUS_ROUTES = ("/v1/status", "/v1/jobs/job", "/v1/clients")


def frames():
    """The first model, and an update that adds 1.0."""
    shape = (PARAMETERS // TENSORS,)
    tensors = [
        Tensor(name=str(i), dtype="float32", shape=shape, role="trainable") for i in range(TENSORS)
    ]
    layout = Layout(tensors=tensors)

    def filled(value, **fields):
        arrays = {tensor.name: np.full(shape, value, np.float32) for tensor in layout.travelling}
        specs = [Spec.of(name, array) for name, array in arrays.items()]
        return Frame(Contribution(tensors=specs, **fields), arrays)

    return {"layout": filled(0, layout=layout), "train": filled(1, examples=1)}


def take_part(url, name, token, answers):
    hello = Join(name=name, task="default", framework="load", evaluates=False)
    transport, ended = Transport(Link(url, token), name, lambda: hello), threading.Event()
    transport.join()

    def beat():
        while not ended.wait(transport.welcome.heartbeat):
            transport.heartbeat()

    threading.Thread(target=beat, daemon=True).start()
    following = None
    while not (work := transport.poll(following)).ending:
        following = work.job
        if assignment := work.assignment:
            if model := assignment.model:
                transport.download(work.job, model, np.empty(model.size, np.uint8))
            transport.upload(assignment.exchange, answers[assignment.kind])
    ended.set()


def watch(url, token):
    """The seconds that each status request took, from round 1's commit to the job's end."""
    http, seconds = urllib3.PoolManager(headers={"Authorization": f"Bearer {token}"}), []
    while not (job := http.request("GET", f"{url}/v1/jobs/job").json())["ended_at"]:
        for route in STATUS_ROUTES if job["round"] else ():
            started = time.perf_counter()
            http.request("GET", url + route)
            seconds.append(time.perf_counter() - started)
            time.sleep(0.01)
        time.sleep(0.01 if job["round"] else 0.1)
    return seconds


def measure(sites):
    job = {
        "name": "job",
        "rounds": ROUNDS if sites > 100 else 5 * ROUNDS,
        "clients": {"min": sites},
    }
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        Lab(Path(folder)) as lab,
        spawn.Pool(1) as watcher,
    ):
        server, answers = lab.start_server(job, tokens=True), frames()
        tokens = {name: lab.invite(name) for name in (f"site-{i:04}" for i in range(sites))}
        watching = watcher.apply_async(watch, (lab.url, lab.invite("watcher", "viewer")))
        before = sum(psutil.Process(server.pid).cpu_times()[:2])
        with ThreadPoolExecutor(sites) as threads:
            list(threads.map(lambda name: take_part(lab.url, name, tokens[name], answers), tokens))
        cpu = (sum(psutil.Process(server.pid).cpu_times()[:2]) - before) / job["rounds"]
        peak, records, waits = peak_mib(server.pid), lab.finish(), watching.get()
        if not is_correct(list(lab.model().values()), PARAMETERS, job["rounds"]):
            raise SystemExit("the final model is wrong")
    if any(len(record["clients"]) != sites for record in records):
        raise SystemExit("a round went on without some sites")
    ends = [record["started_at"] + record["seconds"] for record in records]
    seconds, slow = np.diff(ends).mean(), np.percentile(waits, 99) * 1000
    print(f"| {sites} | {seconds:.3g} | {cpu:.3g} | {peak:.0f} | {slow:.0f} ({len(waits)}) |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sites", type=int, nargs="+")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(
        "| sites | seconds a round | server CPU seconds | server MiB | status p99, ms (replies) |"
    )
    for sites in parser.parse_args().sites:
        measure(sites)


if __name__ == "__main__":
    main()
