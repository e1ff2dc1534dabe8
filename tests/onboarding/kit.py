"""What the tests of first steps share."""

import subprocess
import tomllib
import venv
from pathlib import Path

from tests.harness import BIN

ROOT = Path(__file__).parents[2]


def read(path):
    return tomllib.loads(path.read_text(encoding="utf-8"))


def start_as_written(lab, config, program=BIN / "fl-client"):
    """Start a site on a config that we ship, with only the server's port changed."""
    config.write_text(config.read_text().replace("http://127.0.0.1:8470", lab.url))
    return lab.spawn(read(config)["name"], [program, "--config", config, "--once"])


def run_to_end(lab, job, sites):
    """The job's rounds. A site that fails ends the test at once."""
    assert [site.exit_status(850) for site in sites] == [0] * len(sites)
    return lab.finish(job)


def new_environment(folder, *packages):
    """Install into an empty environment, and give the folder of its programs."""
    venv.create(folder, with_pip=True)
    install = [folder / "bin/pip", "install", "--quiet", "--no-compile", *packages]
    subprocess.run(install, cwd=folder, check=True)
    return folder / "bin"
