"""How the ranks meet, and come to serve one layout."""

from eplb.worker.agree._commits import check_target
from eplb.worker.agree._membership import Membership, rank_and_size
from eplb.worker.agree._migration import Commit, Live, Migration
from eplb.worker.agree._vote import Vote

__all__ = ["Commit", "Live", "Membership", "Migration", "Vote", "check_target", "rank_and_size"]
