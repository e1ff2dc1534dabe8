"""fedlane, declearn, Flower and bare TCP side by side, each checked for the right model."""

import argparse
import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import mean

import psutil

from benchmarks import rounds
from benchmarks.peers.chart import draw

ROOT = Path(__file__).parents[2]
PEERS = {"declearn": "declearn[websockets]==2.9.1", "Flower": "flwr==1.42.0"}
MODELS_A_SITE = {"declearn": 12, "Flower": 22}
"""About how many models' worth of memory each site costs, its share of the server included."""
LARGE, SMALL = 25_000_000, 10_000
CASES = {(LARGE, 4, 4): 4, (LARGE, 16, 2): 1, (SMALL, 4, 200): 6}
"""Parameters, sites and timed rounds; and how often the systems take turns, as a machine drifts."""


def environment_of(peer):
    """Each peer has its own, since their pins conflict."""
    folder = ROOT / "benchmarks" / ".peers" / peer
    python, done = folder / "bin" / "python", folder / "installed"
    if not done.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", PEERS[peer]], check=True)
        done.touch()
    return python


def run_script(python, module, case):
    command = [python, "-m", f"benchmarks.peers.{module}_round", *map(str, case)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{module} failed:\n{result.stderr[-2000:]}")
    return json.loads(result.stdout.splitlines()[-1])


def run_fedlane(case):
    own = rounds.measure(*case)
    return own | {"bytes": own["bytes_up"] + own["bytes_down"]}


def compare(case, pythons):
    systems = {"fedlane": run_fedlane}
    for peer, python in pythons.items():
        if case[0] * 4 * case[1] * MODELS_A_SITE[peer] < psutil.virtual_memory().total:
            systems[peer] = partial(run_script, python, peer.lower())
        else:
            print(f"{peer} is left out with {case[1]} sites: this machine has too little memory")
    systems["bare TCP"] = partial(run_script, sys.executable, "floor")
    turns = {system: [] for system in systems}
    for _ in range(CASES[case]):
        for system, run in systems.items():
            os.sync()  # so that no system pays for the files of the one before
            turns[system].append(run(case))
    results = {
        system: {key: mean(run[key] for run in runs) for key in runs[0]}
        for system, runs in turns.items()
    }
    own = results["fedlane"]
    for system, figures in results.items():
        seconds = figures["seconds_per_round"]
        print(
            f"| {case[0] * 4 / 1e6:g} MB, {case[1]} sites | {system} | {seconds:.3g}"
            f" | {seconds / own['seconds_per_round']:.2f} | {figures['server_peak_mib']:,.0f}"
            f" | {figures['site_peak_mib']:,.0f} | {figures['bytes'] / 1e6:,.4g} |",
            flush=True,
        )
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=ROOT / "docs" / "images" / "rounds.png")
    chart = parser.parse_args().chart
    pythons = {peer: environment_of(peer) for peer in PEERS}
    print(
        "| case | system | seconds a round | against fedlane | server MiB | site MiB | MB moved |"
    )
    print("| --- " * 7 + "|")
    results = {case: compare(case, pythons) for case in CASES}
    large = {sites: systems for (size, sites, _), systems in results.items() if size == LARGE}
    draw(large, "One round with a 100 MB model and no training (less is better)", chart)


if __name__ == "__main__":
    main()
