"""What `fl-server status` prints."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fl_shared.console import format_figures
from fl_shared.tables.report import format_report


def render(status: dict[str, Any]) -> RenderableType:
    """Everything goes through `Text`, so that a name is never taken for markup."""
    parts: list[RenderableType] = [_job_lines(job) for job in status["jobs"]]
    if not parts:
        parts.append(Text("No jobs. Add one with: fl-server submit job.toml"))
    if report := status.get("statistics"):
        parts.append(Text(f"\n{format_report(report)}"))
    parts += [Text(), _sites(status["clients"], status["server"]["time"])]
    errors = [site for site in status["clients"] if site["last_error"]]
    return Group(*parts, *(Text(f"{site['name']}: {site['last_error']}") for site in errors))


def _job_lines(job: dict[str, Any]) -> Text:
    facts = [job["state"], f"round {job['round']}/{job['rounds']}", format_figures(job["metrics"])]
    if job["seconds_left"] is not None:
        facts.append(f"about {job['seconds_left']:.0f} s left")
    if job["epsilon"] is not None:
        facts.append(f"epsilon {job['epsilon']:.3g}")
    note = f"waiting for {job['waiting_for']}" if job["waiting_for"] else job["reason"]
    line = Text.assemble((job["name"], "bold"), ": ", ", ".join(filter(None, facts)))
    return line.append(f"\n  {note}") if note else line


def _sites(sites: list[dict[str, Any]], now: float) -> RenderableType:
    if not sites:
        return Text("No site has joined. Invite one with: fl-server invite NAME --out FOLDER")
    table = Table(box=None, pad_edge=False)
    for title in ("site", "task", "framework", "device", "peak memory", "epsilon", "contact"):
        table.add_column(title, overflow="fold")
    for site in sites:
        cells = [site[key] for key in ("name", "task", "framework", "device")]
        cells.append(f"{site['peak_memory'] / 2**20:.0f} MiB" if site["peak_memory"] else "-")
        cells.append("-" if site["epsilon"] is None else f"{site['epsilon']:.3g}")
        cells.append("online" if site["online"] else f"offline, {now - site['last_seen']:.0f} s")
        table.add_row(*map(Text, cells))
    return table
