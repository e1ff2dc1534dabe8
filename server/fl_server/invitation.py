"""The folder that `fl-server invite` writes, to be handed to a site or a person."""

import json
from pathlib import Path
from typing import Any

from fl_shared.files import file_name_for, write_file
from fl_shared.link import is_loopback, parse_url

CONFIG_FILE = "client.toml"
TASK = """
[task]
name = "default"                 # a job reaches the sites whose task has the job's `task` as name
factory = "task.py:make_task"    # `fl-client init torch` writes a starter
# args = { data = "data.npz" }
# For a table, with no code, replace factory with:
# table = { path = "data.csv", val_fraction = 0.2 }
"""


def write_invitation(invitation: dict[str, Any], folder: Path) -> list[Path]:
    """The files written. A config that is already there, perhaps filled in, is kept."""
    token_file = f"{file_name_for(invitation['name'])}.token"
    files = {token_file: invitation["token"] + "\n"}
    settings = {"server": invitation["url"], "name": invitation["name"], "token_file": token_file}
    if invitation["ca"]:
        files["ca.pem"], settings["ca_file"] = invitation["ca"], "ca.pem"
    if invitation["role"] == "site" and not (folder / CONFIG_FILE).exists():
        lines = [
            f"{key} = {json.dumps(text, ensure_ascii=False)}" for key, text in settings.items()
        ]
        address = parse_url(invitation["url"], "the server's URL")
        if address.scheme == "http" and not is_loopback(address.host):
            lines.append(
                "# allow_insecure = true  # the server has no TLS: only on a trusted network"
            )
        files[CONFIG_FILE] = "\n".join([*lines, TASK])
    for name, text in files.items():
        write_file(folder / name, [text.encode()])
    return [folder / name for name in files]
