"""Installs as a user would, outside the checkout."""

import subprocess
import sys

import pytest

from tests.onboarding.kit import ROOT, new_environment, read, run_to_end, start_as_written

FRAMEWORKS = {"torch", "tensorflow", "keras", "jax", "sklearn", "pandas"}


def frameworks_in(programs):
    installed = programs.parent.glob("lib/*/site-packages/*")
    return FRAMEWORKS & {path.name for path in installed}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("extra", ["sklearn", "torch"])
def test_a_wheel_serves_and_a_site_from_git_needs_only_its_own_extra(lab, extra):
    subprocess.run([sys.executable, "-m", "build", "--outdir", lab.folder, ROOT], check=True)
    base = new_environment(lab.folder / "base", *lab.folder.glob("*.whl"))
    source = f"fedlane[{extra}] @ git+file://localhost{ROOT.as_posix()}"  # pip 23 wants a host
    site = new_environment(lab.folder / extra, "-c", ROOT / "constraints.txt", source)
    assert (frameworks_in(base), frameworks_in(site)) == (set(), {extra})

    folder = lab.folder / "site"
    subprocess.run([base / "fl-client", "init", extra, folder], check=True)
    refused = lab.run(base / "fl-client", "check", "--config", folder / "client.toml")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert f"[{extra}]" in refused.stderr
    assert "[sklearn]" in lab.run(base / "fl-sim", "demo").stderr

    lab.start_server(read(folder / "job.toml"), program=[base / "fl-server"])
    sites = [start_as_written(lab, folder / "client.toml", site / "fl-client")]
    assert run_to_end(lab, "first", sites)[-1]["metrics"]["accuracy"] > 0.9
    assert b"<html" in lab.request("GET", "/").data
