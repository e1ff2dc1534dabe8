"""Who may do what, and the record of what they did."""

import hashlib
import logging
import logging.handlers
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from fl_server.api import ADMIN_TOKEN_FILE
from fl_server.store import Store
from fl_shared.console import JsonFormatter
from fl_shared.files import write_file
from fl_shared.limits import MIB

Role = Literal["site", "viewer", "admin"]
ADMIN = "admin"


@dataclass(frozen=True)
class Caller:
    name: str
    role: Role


class Tokens:
    """Only hashes are stored. A token has 256 random bits, so a plain hash is enough."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._callers = {
            hash: Caller(name, cast(Role, role)) for name, role, hash in store.tokens()
        }

    def find(self, token: str) -> Caller | None:
        return self._callers.get(_hash(token))

    def issue(self, name: str, role: Role) -> str:
        """A new token, in place of any that the name had."""
        token = f"fl_{secrets.token_urlsafe(32)}"
        self.store.put_token(name, role, _hash(token))
        self._callers = self._without(name) | {_hash(token): Caller(name, role)}
        return token

    def revoke(self, name: str) -> bool:
        self.store.drop_token(name)
        before, self._callers = self._callers, self._without(name)
        return len(before) > len(self._callers)

    def ensure_admin(self) -> bool:
        """Write the operator's token unless its file is there. True if it is new."""
        path = self.store.folder / ADMIN_TOKEN_FILE
        if path.exists():
            return False
        write_file(path, [f"{self.issue(ADMIN, 'admin')}\n".encode()])
        return True

    def _without(self, name: str) -> dict[str, Caller]:
        return {hash: caller for hash, caller in self._callers.items() if caller.name != name}


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class Audit:
    """`audit.log`: a JSON object a line. It rotates, so that strangers cannot fill the disk."""

    def __init__(self, folder: Path) -> None:
        self._handler = logging.handlers.RotatingFileHandler(
            folder / "audit.log", maxBytes=64 * MIB, backupCount=9, encoding="utf-8", delay=True
        )
        self._handler.setFormatter(JsonFormatter())

    def record(self, event: str, **fields: object) -> None:
        entry = {"msg": event, "levelname": "INFO", "fields": fields}
        self._handler.handle(logging.makeLogRecord(entry))

    def close(self) -> None:
        self._handler.close()
