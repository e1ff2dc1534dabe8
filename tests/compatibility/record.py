"""Add to what later versions must keep: python -m tests.compatibility.record.

It adds new public names, and records a state format or a protocol only if it is new.
"""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import msgpack

from fl_client import memory, transport
from fl_client.config import Privacy, read_config
from fl_client.daemon import Daemon
from fl_client.ledger import Ledger
from fl_server import store
from fl_shared.job import Job
from fl_shared.messages import PROTOCOL, Brief
from tests.compatibility.surface import surface
from tests.harness import Lab, until

HERE = Path(__file__).parent
NAMES = HERE / "names.txt"
SITES = {"a": {"rows": 10, "momentum": 0.5}, "b": {"rows": 30, "momentum": 0.5}}
JOB = {
    "name": "job",
    "rounds": 6,
    "aggregate": {"transforms": [{"name": "momentum", "beta": 0.5}]},
}
SOLO_JOB = {"name": "job", "rounds": 2, "clients": {"min": 1}}
PRIVACY = Privacy(epsilon=3)


@contextmanager
def new_lab():
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        yield lab


def record_state(target):
    """A job that is killed half way, with tokens, server momentum, site state and a ledger."""
    with new_lab() as lab:
        lab.start_server(JOB, tokens=True)
        for name, args in SITES.items():
            lab.start_site(name, args=args | {"seconds": 0.5}, state_dir="memory")
        until(lambda: lab.job()["round"] >= 3)
        lab.__exit__()
        with closing(sqlite3.connect(lab.state / store.DATABASE)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        passing = shutil.ignore_patterns(
            "lock", "*.token", "*.log", "*.toml", "address.json", "spool"
        )
        shutil.copytree(lab.state, target / lab.state.name, ignore=passing)
        for name in SITES:
            shutil.copytree(lab.folder / f"site-{name}", target / f"site-{name}", ignore=passing)
    ledger = Ledger(PRIVACY, memory.FolderMemory(target / "site-a" / "memory"))
    brief = Brief(id="0" * 32, job=Job(name="private", rounds=1))
    ledger.charge(brief, ledger.plan(brief, examples=1000))


def record_exchange(target):
    """All that a real site says in a job, and what the server answered."""
    calls, call = [], transport.Transport._call

    def recording(self, method, path, body=None, *args, **kwargs):
        sent = transport.pack(body) if isinstance(body, transport.Message) else body or b""
        reply = call(self, method, path, body, *args, **kwargs)
        if path != "/poll" or msgpack.unpackb(reply).keys() & {"assignment", "ending"}:
            calls.append({"method": method, "path": path, "sent": sent.hex(), "reply": reply.hex()})
        return reply

    def noting(self, job, file, buffer):
        calls.append({"method": "GET", "path": f"/jobs/{job}/files/{file.digest}?offset=0"})
        download(self, job, file, buffer)

    download = transport.Transport.download
    transport.Transport._call, transport.Transport.download = recording, noting
    with new_lab() as lab:
        lab.start_server(SOLO_JOB, "--dead-after", "600")
        Daemon(*read_config(lab.configure_site("a")), "cpu", once=True).run()
    target.write_text(json.dumps(calls, indent=1) + "\n")


if __name__ == "__main__":
    known = set(NAMES.read_text().splitlines()) if NAMES.exists() else set()
    NAMES.write_text("".join(f"{line}\n" for line in sorted(known | surface())))
    if not (state := HERE / f"server-{store.FORMAT}-site-{memory.FORMAT}").exists():
        record_state(state)
    if not (exchange := HERE / f"protocol-{PROTOCOL}.json").exists():
        record_exchange(exchange)
