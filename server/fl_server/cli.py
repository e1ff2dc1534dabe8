"""The `fl-server` command."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from rich.console import Console
from rich.live import Live
from typer import Argument, Option

from fl_server.api import ADDRESS_FILE, ADMIN_TOKEN_FILE, Federation
from fl_server.invitation import write_invitation
from fl_server.status import render
from fl_shared.console import JsonLogs, new_app, run_command, start_logging
from fl_shared.errors import ConfigError, FedlaneError
from fl_shared.files import is_claimed
from fl_shared.link import Refused

app = new_app("Run a federation's server, and work with it.")

STATE_DIR = Path("fl-state")
StateDir = Annotated[Path, Option(envvar="FL_STATE_DIR", help="The server's state folder.")]
Url = Annotated[str | None, Option(envvar="FL_URL", help="The server, from another machine.")]
TokenFile = Annotated[Path | None, Option(help="The token to use with --url.")]
CaFile = Annotated[Path | None, Option(help="The certificate to trust with --url.")]
JobName = Annotated[str, Argument(metavar="JOB")]


@app.command()
def run(
    job: Annotated[Path | None, Argument(help="A job to start, or to resume.")] = None,
    state_dir: StateDir = STATE_DIR,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8470,
    url: Annotated[str | None, Option(envvar="FL_URL", help="The address sites dial.")] = None,
    tls: Annotated[str | None, Option(help="'auto', or a PEM file with your certificate.")] = None,
    tls_key: Annotated[Path | None, Option(help="Its key, if that is in another file.")] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="No tokens; loopback only.")] = False,
    once: Annotated[bool, Option("--once", help="Exit when the job ends.")] = False,
    dead_after: Annotated[float, Option(min=0.5, help="A site's longest silence, in s.")] = 15,
    json_logs: JsonLogs = False,
    first_steps: Annotated[str | None, Option(envvar="FL_FIRST_STEPS", hidden=True)] = None,
) -> None:
    """Start the server."""
    from fl_server.serve import Options, serve

    start_logging(json_logs)
    options = Options(
        state_dir, job, host, port, url, tls, tls_key, no_auth, once, dead_after, (), first_steps
    )
    if not serve(options):
        raise FedlaneError("the job did not finish; `fl-server status` says why")


@app.command()
def invite(
    name: str,
    out: Annotated[Path, Option(help="The folder to write.")],
    role: Literal["site", "viewer", "admin"] = "site",
    state_dir: StateDir = STATE_DIR,
    url: Url = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Make a token, and for a site its config. An earlier token of this name stops working."""
    with _Where(state_dir, url, token_file, ca_file).connect() as federation:
        out.mkdir(parents=True, exist_ok=True)
        invitation = federation._call("POST", "/v1/tokens", {"name": name, "role": role})
    files = ", ".join(map(str, write_invitation(invitation, out)))
    print(f"Wrote {files}. Hand them to {name} over a channel that you trust.")


@app.command()
def revoke(
    name: str,
    state_dir: StateDir = STATE_DIR,
    url: Url = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Withdraw a token, at once."""
    with _Where(state_dir, url, token_file, ca_file).connect() as federation:
        federation._call("DELETE", f"/v1/tokens/{quote(name, safe='')}")
    print(f"Revoked the token of {name}.")


@app.command()
def submit(
    job: Path,
    name: Annotated[str | None, Option(help="Another name than the file's.")] = None,
    state_dir: StateDir = STATE_DIR,
    url: Url = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Add a job."""
    with _Where(state_dir, url, token_file, ca_file).connect() as federation:
        view = federation.submit(job, name)
    if view["ended_at"]:
        raise ConfigError(f"job {view['name']} is already {view['state']}; run it anew with --name")
    print(f"Job {view['name']} is {view['state']}.")


@app.command()
def cancel(
    job: JobName,
    state_dir: StateDir = STATE_DIR,
    url: Url = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """End a job. Its committed rounds stay."""
    with _Where(state_dir, url, token_file, ca_file).connect() as federation:
        print(f"Job {job} is {federation.cancel(job)['state']}.")


@app.command()
def export(
    job: JobName,
    out: Annotated[Path, Option(help="The folder to write.")],
    version: Annotated[str, Option(help="latest, best, or a round's number.")] = "latest",
    state_dir: StateDir = STATE_DIR,
    url: Url = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Write a job's model and its card. The server may be stopped."""
    with _Where(state_dir, url, token_file, ca_file).connect(reading=True) as federation:
        print(f"Wrote {federation.export(job, out, version)}.")


@app.command()
def status(
    job: Annotated[str | None, Argument(help="Only this job, with a table's statistics.")] = None,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    state_dir: StateDir = STATE_DIR,
    url: Url = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show jobs and sites. The server may be stopped."""
    where, console = _Where(state_dir, url, token_file, ca_file), Console()
    console = console if console.is_terminal else Console(width=1000)
    with where.connect(reading=not watch) as federation, Live(console=console) as live:
        while True:
            snapshot = _snapshot(federation, job)
            if as_json:
                console.file.write(json.dumps(snapshot) + "\n")
                console.file.flush()
            elif watch and console.is_terminal:
                live.update(render(snapshot))
            else:
                console.print(render(snapshot))
            if not watch:
                return
            time.sleep(1)


def _snapshot(federation: Federation, job: str | None) -> dict[str, Any]:
    snapshot = {
        "server": federation._call("GET", "/v1/status"),
        "jobs": [federation.job(job)] if job else federation.jobs(),
        "clients": federation.clients(),
    }
    if job:
        with suppress(Refused):
            path = f"/v1/jobs/{quote(job, safe='')}/statistics"
            snapshot["statistics"] = federation._call("GET", path)
    return snapshot


@dataclass(frozen=True)
class _Where:
    state_dir: Path
    url: str | None
    token_file: Path | None
    ca_file: Path | None

    @contextmanager
    def connect(self, reading: bool = False) -> Iterator[Federation]:
        is_here = (self.state_dir / ADDRESS_FILE).exists()
        if self.url and (self.token_file or not is_here):
            yield Federation(self.url, self.token_file, self.ca_file)
        elif is_here and is_claimed(self.state_dir):
            yield Federation.from_state_dir(self.state_dir)
        elif is_here and reading:
            from fl_server.serve import at_rest

            with at_rest(self.state_dir) as url:
                yield Federation(url, self.state_dir / ADMIN_TOKEN_FILE)
        else:
            raise ConfigError(
                f"no server is running on {self.state_dir}; start it with `fl-server run`,"
                " or name it with --state-dir or --url"
            )


def main() -> None:
    run_command(app)
