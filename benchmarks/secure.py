"""A secure round against a plain one: python -m benchmarks.secure PARAMETERS SITES.

The same processes, on loopback, run a plain job and then a secure one, with no training. A first
round is timed apart: a secure one has wider words. Memory is VmHWM, so this needs Linux.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

from benchmarks.peers.measuring import is_correct, peak_mib
from tests.harness import BIN, Lab

TASK = f"{Path(__file__).with_name('add_one.py')}:make_task"


def run_job(lab, name, parameters, rounds):
    job = {"name": name, "rounds": rounds + 1, "clients": {"min": len(lab.processes) - 1}}
    lab.submit(job | {"aggregate": {"secure": name == "secure"}})
    while not lab.job(name)["ended_at"]:
        if any(process.poll() is not None for process in lab.processes):
            lab.print_logs()
            raise SystemExit("the server or a site ended early")
        time.sleep(0.5)
    peaks = {"server": peak_mib(lab.server.pid), "site": peak_mib(lab.processes[-1].pid)}
    records = lab.finish(name)
    if not is_correct(list(lab.model(name).values()), parameters, rounds + 1):
        raise SystemExit(f"the final model is not {parameters} values of {rounds + 1}")
    ends = [record["started_at"] + record["seconds"] for record in records]
    return {
        "seconds_per_round": (ends[-1] - ends[0]) / rounds,
        "first_round_seconds": records[0]["seconds"],
        "aggregate_seconds": records[-1]["aggregate_seconds"],
        "mb_up": records[-1]["bytes_up"] / 1e6,
        **{f"{party}_peak_mib": peak for party, peak in peaks.items()},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parameters", type=int)
    parser.add_argument("sites", type=int)
    parser.add_argument("--rounds", type=int, default=4)
    options, seconds = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        lab.start_server(None, "--dead-after", "120", tokens=True)  # many sites start slowly
        args = {"parameters": options.parameters, "framework": "numpy"}
        names = [f"s{index}" for index in range(options.sites)]
        for name, config in [(n, lab.configure_site(n, TASK, args)) for n in names]:
            lab.spawn(name, [BIN / "fl-client", "--config", config])
        for name in ("plain", "secure"):
            result = run_job(lab, name, options.parameters, options.rounds)
            seconds[name] = result["seconds_per_round"]
            print(name, json.dumps({key: round(value, 2) for key, value in result.items()}))
    print(f"a secure round takes {seconds['secure'] / seconds['plain']:.2f} times a plain one")


if __name__ == "__main__":
    main()
