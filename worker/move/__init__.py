"""How an expert's bytes reach a slot."""

from eplb.worker.move._formats import check_movable, fill_slot
from eplb.worker.move._peers import start_exchange
from eplb.worker.move._replicas import SlotCopy, copy_slots, differing_replicas, without_twins
from eplb.worker.move._room import lack_of_room
from eplb.worker.move._rows import RowFormat, copy_bytes
from eplb.worker.move._staging import DEFAULT_STAGING_BYTES, SOURCES, Staging, make_staging
from eplb.worker.move._store import HostStore, find_hosts

__all__ = [
    "DEFAULT_STAGING_BYTES",
    "SOURCES",
    "HostStore",
    "RowFormat",
    "SlotCopy",
    "Staging",
    "check_movable",
    "copy_bytes",
    "copy_slots",
    "differing_replicas",
    "fill_slot",
    "find_hosts",
    "lack_of_room",
    "make_staging",
    "start_exchange",
    "without_twins",
]
