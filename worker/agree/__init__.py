"""How the ranks meet, and come to serve one layout."""

from eplb.worker.agree._commits import check_target
from eplb.worker.agree._membership import Membership, rank_and_size
from eplb.worker.agree._migration import Commit, Live, Migration
from eplb.worker.agree._refill import Refill, plan_refill
from eplb.worker.agree._voter import Voter

__all__ = [
    "Commit",
    "Live",
    "Membership",
    "Migration",
    "Refill",
    "Voter",
    "check_target",
    "plan_refill",
    "rank_and_size",
]
