"""Many clients on one machine or on a cluster, run by the code that is deployed."""

from fl_sim.partitions import partition
from fl_sim.result import Result
from fl_sim.simulation import simulate

__all__ = ["Result", "partition", "simulate"]
