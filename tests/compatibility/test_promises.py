"""What a release has promised. Add to the records with `record.py`, and never edit them."""

import importlib
import json
import re
import shutil

import msgpack
import numpy as np
import pytest

from fl_client.ledger import Ledger
from fl_client.memory import FolderMemory
from tests.compatibility.record import HERE, NAMES, PRIVACY, SITES, SOLO_JOB
from tests.compatibility.surface import DOCS, PACKAGES, surface
from tests.harness import until
from tests.tasks import rows_of


def test_no_public_name_goes_and_each_new_one_is_recorded():
    promised, present = set(NAMES.read_text().splitlines()), surface()
    assert sorted(promised - present) == [], "a release has promised these"
    assert sorted(present - promised) == [], "run: python -m tests.compatibility.record"


def test_the_docs_name_all_that_is_public():
    docs = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    names = {name for package in PACKAGES for name in importlib.import_module(package).__all__}
    for line in NAMES.read_text().splitlines():
        if line.startswith(("job.toml", "client.toml")) or " --" in line:
            names.add(re.split("[ .]", line)[-1])
    assert sorted(name for name in names if name not in docs) == []


@pytest.mark.parametrize("stored", sorted(HERE.glob("server-*")), ids=lambda path: path.name)
def test_stored_state_opens_and_its_job_finishes(lab, stored):
    shutil.copytree(stored, lab.folder, dirs_exist_ok=True)
    spent = Ledger(PRIVACY, FolderMemory(lab.folder / "site-a" / "memory")).spent
    assert spent == pytest.approx(0.9 * PRIVACY.epsilon, rel=0.01)
    lab.start_server(tokens=True)
    assert 3 <= lab.job()["round"] < 6
    for name, args in SITES.items():
        lab.start_site(name, args=args, state_dir="memory", token_file="token")
    assert [record["clients"] for record in lab.finish()] == [["a", "b"]] * 6

    w, velocity, steps = np.zeros(4), 0, dict.fromkeys(SITES, 0)
    for number in range(1, 7):
        for name, args in SITES.items():
            x, y = rows_of(name, args["rows"])
            steps[name] = x.T @ (x @ w - y) / len(y) + 0.5 * steps[name]
        velocity = 0.5 * velocity + 0.1 * (10 * steps["a"] + 30 * steps["b"]) / 40
        w = w - velocity
        np.testing.assert_allclose(lab.model(version=number)["w"], w, rtol=1e-10)


@pytest.mark.parametrize("stored", sorted(HERE.glob("protocol-*")), ids=lambda path: path.name)
def test_an_old_sites_requests_are_accepted_and_get_what_it_reads(lab, stored):
    lab.start_server(SOLO_JOB)
    ids = {}  # from those in the record to this server's

    def request(method, path, body=b""):
        for old, new in ids.items():
            path, body = path.replace(old, new), body.replace(old.encode(), new.encode())
        headers = {"Fedlane-Site": "a", "Fedlane-Session": next(iter(ids.values()), "")}
        reply = lab.request(method, f"/v1/site{path}", body=body, headers=headers)
        assert reply.status < 300, reply.data
        return reply.data

    def poll(body):
        work = msgpack.unpackb(request("POST", "/poll", body))
        return work if work.keys() & {"assignment", "ending"} else None

    def compare(old, new):
        if isinstance(old, dict):
            for key in old:
                compare(old[key], new[key])
        elif isinstance(old, str) and re.fullmatch("[0-9a-f]{32}", old):
            ids[old] = new
        elif not isinstance(old, float):
            assert old == new

    for call in json.loads(stored.read_text()):
        sent, old = (bytes.fromhex(call.get(key, "")) for key in ("sent", "reply"))
        if call["path"] == "/poll":
            compare(msgpack.unpackb(old), until(lambda sent=sent: poll(sent)))
        elif (new := request(call["method"], call["path"], sent)) and old:
            old, new = msgpack.unpackb(old), msgpack.unpackb(new)
            if "work" in old and "work" not in new:  # a receipt encloses only what is ready
                old.pop("model", None)
                new["work"] = until(lambda: poll(msgpack.packb({})))
            compare(old, new)

    x, y = rows_of("a")
    w = 0.1 * x.T @ y / len(y)
    w -= 0.1 * x.T @ (x @ w - y) / len(y)
    assert lab.finish()[-1]["metrics"]["loss"] == pytest.approx(np.mean((x @ w - y) ** 2))
    np.testing.assert_allclose(lab.model()["w"], w)
