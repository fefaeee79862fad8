"""The part of `eplb run` that runs in a rank, and loads torch."""

from eplb.serving.rank._elastic import serve_elastically
from eplb.serving.rank._serve import serve
from eplb.serving.rank._toy import Experts
from eplb.serving.rank._world import bound_store, joined, own_device

__all__ = ["Experts", "bound_store", "joined", "own_device", "serve", "serve_elastically"]
