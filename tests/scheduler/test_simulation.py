import pytest
from released_vote import ReleasedRank
from simulated_ranks import RANK_FAULTS, ViolationError, VotingRank
from simulation import ScheduledWorld, simulate

from eplb.worker.agree._vote import Vote


def test_every_pass_is_right_and_balancing_resumes_in_1000_schedules():
    counts = simulate(range(1000), recovery_every=5)
    assert counts["commits"] > 500 and counts["recoveries"] > 150
    assert min(counts[kind] for kind in (*RANK_FAULTS, "raised", "missed meetings")) > 10


def test_the_same_holds_with_the_scheduler_and_its_faults():
    counts = simulate(range(80), ScheduledWorld)
    assert counts["commits"] > 100 and min(counts[kind] for kind in ScheduledWorld.faults) > 0


@pytest.mark.parametrize("fault", ["freeze", "slow link", "missed step", "doubled step", "pause apart", "close apart"])
def test_the_simulation_finds_each_fault_of_the_released_vote(fault):
    with pytest.raises(ViolationError, match="ranks serve different layouts"):
        simulate(range(1, 1000), recovery_every=1000, rank_class=ReleasedRank, only=fault)


def test_without_faults_the_released_vote_passes_and_no_meeting_is_missed():
    assert simulate(range(100), rank_class=ReleasedRank, only="failed copy")["commits"] > 100
    assert not simulate(range(200), only="failed copy")["missed meetings"]


class TimeoutMeansNo(VotingRank):
    def connect(self):
        super().connect()
        decide = self.decide
        self.decide = lambda number, yes: yes and decide(number, yes)


class BlindVote(Vote):
    def count(self, steps, passes):
        return super().count(steps, 0)


class NeitherPassesNorDevice(VotingRank):
    vote_class = BlindVote


@pytest.mark.parametrize("broken", [TimeoutMeansNo, NeitherPassesNorDevice])
def test_the_simulation_notices_if_either_rule_of_the_vote_is_broken(broken):
    with pytest.raises(ViolationError, match="ranks serve different layouts"):
        simulate(range(1, 5000), recovery_every=5000, rank_class=broken)
