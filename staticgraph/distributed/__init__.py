"""Data-parallel training over MPI. Without a launcher such as mpiexec, the process is the only rank."""

from staticgraph.distributed.ranks import all_reduce, rank, world_size
from staticgraph.distributed.training import data_parallel
from staticgraph.hints import hint_module

__all__ = ["all_reduce", "data_parallel", "rank", "world_size"]

hint_module(__name__)
