"""How an expert's bytes reach a slot."""

from eplb.worker.move._peers import device_group, start_exchange
from eplb.worker.move._replicas import copy_slots, differing_replicas, without_twins
from eplb.worker.move._rows import RowFormat, copy_bytes
from eplb.worker.move._staging import SOURCES, Staging, make_staging
from eplb.worker.move._store import HostStore, find_hosts

__all__ = [
    "SOURCES",
    "HostStore",
    "RowFormat",
    "Staging",
    "copy_bytes",
    "copy_slots",
    "device_group",
    "differing_replicas",
    "find_hosts",
    "make_staging",
    "start_exchange",
    "without_twins",
]
