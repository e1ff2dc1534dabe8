"""Give each site a text to try the example with: the manuals of some of Python's own modules."""

import inspect
from importlib import import_module
from pathlib import Path

MODULES = {
    "site-a": ["smtplib", "imaplib", "ftplib"],
    "site-b": ["statistics", "fractions", "random"],
    "site-c": ["shutil", "tempfile", "tarfile"],
}


def docstrings(holder, module):
    for _, member in inspect.getmembers(holder):
        if getattr(member, "__module__", None) == module and member.__doc__:
            yield " ".join(member.__doc__.split())
            if inspect.isclass(member) and inspect.ismodule(holder):
                yield from docstrings(member, module)


for site, modules in MODULES.items():
    lines = dict.fromkeys(
        line for name in modules for line in docstrings(import_module(name), name)
    )
    Path(__file__).with_name(f"{site}.txt").write_text("\n".join(lines), encoding="utf-8")
