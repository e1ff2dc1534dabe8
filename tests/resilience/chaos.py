"""Kill the server and the sites, and cut their links, at random moments of a job.

The model must have the bytes of an unbroken run. `make chaos` runs this.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.harness import Lab, until
from tests.resilience import stateful
from tests.resilience.relay import Relay

ROUNDS_PER_BLOW = 2
PATIENCE = 600


def run(lab, blows, seed):
    """The two models' bytes, and how many blows of each kind fell."""
    rng, rounds = random.Random(seed), ROUNDS_PER_BLOW * blows + 2
    lab.start_server(None, tokens=True)
    with Relay(lab.port) as relay:
        sites = stateful.start_sites(lab, server=relay.url)
        lab.submit(stateful.job("unbroken", rounds))
        pace = sorted(r["seconds"] for r in lab.finish("unbroken", PATIENCE))[rounds // 2]

        stateful.allow_rounds(lab, 0)
        lab.submit(stateful.job("battered", rounds))
        kinds = (["server", "site", "link"] * blows)[:blows]
        rng.shuffle(kinds)
        for number, kind in enumerate(kinds):
            done = number * ROUNDS_PER_BLOW
            if rng.random() < 0.8:  # the other blows fall while the last is being mended
                until(lambda done=done: lab.job("battered")["round"] >= done, PATIENCE)
            stateful.allow_rounds(lab, done + ROUNDS_PER_BLOW)
            time.sleep(rng.uniform(0, min(1.5 * ROUNDS_PER_BLOW * pace, 1)))
            if kind == "server":
                lab.restart(lab.server)
            elif kind == "site":
                index = rng.randrange(len(sites))
                sites[index] = lab.restart(sites[index])
            else:
                relay.cut()
            assert all(site.poll() is None for site in sites), "a site gave up"
            print(f"blow {number + 1}/{blows}: {kind}", flush=True)
        stateful.allow_rounds(lab, rounds)
        history = lab.finish("battered", PATIENCE)
    assert [record["round"] for record in history] == list(range(1, rounds + 1))
    assert not any("Traceback" in process.output for process in (lab.server, *sites))
    return lab.model_bytes("unbroken"), lab.model_bytes("battered"), Counter(kinds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blows", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="fedlane-chaos-"))
    print(f"Logs and state are in {folder}")
    with Lab(folder) as lab:
        unbroken, battered, kinds = run(lab, options.blows, options.seed)
    if unbroken != battered:
        sys.exit(f"The models differ after {dict(kinds)}.")
    print(f"The same {len(unbroken)} bytes after {dict(kinds)}.")


if __name__ == "__main__":
    main()
