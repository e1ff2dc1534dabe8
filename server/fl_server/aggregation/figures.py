"""From sites' metric sums to the pooled figures."""

import numpy as np

from fl_server.aggregation.unmasking import unmasked_sums
from fl_server.coordinator.actions import Gathered
from fl_server.coordinator.records import Figures
from fl_shared.job import Job
from fl_shared.metrics import to_figures


def pool(job: Job, gathered: Gathered) -> tuple[Figures, dict[str, Figures]]:
    """The pooled figures, and each site's own."""
    metrics = job.evaluate.metrics
    if gathered.unmasking:
        return to_figures(metrics, unmasked_sums(gathered)), {}
    totals: dict[str, np.ndarray] = {}
    by_site = {}
    for answer in gathered.answers:
        sums = dict(answer.arrays)
        by_site[answer.site] = to_figures(metrics, sums)
        for name, array in sums.items():
            total = totals.get(name, np.zeros_like(array))
            # Sums of unlike shape, from personal heads of unlike width, have no pooled figure.
            totals[name] = total + array if total.shape == array.shape else np.zeros(0)
    return to_figures(metrics, totals), by_site
