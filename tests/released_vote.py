"""A model of the vote of release 0.1, so that the simulation can be seen to find its faults.

Each step's ballot went into an all-reduce that was read a step later, and a timeout counted as a no.
"""

from simulated_ranks import TIMEOUT, Rank

from eplb.worker.agree._migration import Readiness


class ReleasedRank(Rank):
    def __init__(self, engine, index):
        super().__init__(engine, index)
        self.ballots, self.results, self.open, self.failed = [], {}, False, False

    def staged(self):
        pass

    def cast(self, ballot):
        self.ballots.append(ballot)
        number, ranks, world = len(self.ballots), self.engine.ranks, self.world
        if all(len(rank.ballots) >= number for rank in ranks):
            for rank in ranks:
                delay = 3 * TIMEOUT if world.strikes("slow link") else self.engine.latency
                world.after(world.random() * delay, rank, rank.learn, number)

    def learn(self, number):
        self.results[number] = [rank.ballots[number - 1] for rank in self.engine.ranks]
        self.hear_news()

    def read(self):
        """What all ranks have ready."""
        deadline, self.open = self.world.now + TIMEOUT, False
        while not (ballots := self.results.get(len(self.ballots))):
            if self.world.now >= deadline:
                self.failed = True
                return Readiness.EMPTY
            yield (deadline - self.world.now + 1e-9,)
        return min(ballots)[1] if len({commit for commit, _ in ballots}) == 1 else Readiness.EMPTY

    def step(self):
        self.count_step()
        if self.open and (agreed := (yield from self.read())):
            self.migration.settle(agreed, self.steps)
        self.migration.thaw()
        if not self.failed:
            commit, readiness = self.migration.offer(self.steps)
            frozen = commit and self.migration.freeze(commit, readiness)
            self.cast((commit, readiness) if frozen else (0, Readiness.EMPTY))
            self.open = True

    def pause(self):
        if self.open:  # the ballot lapses, even if it was won
            yield from self.read()
            self.migration.thaw()
        yield from self.unstage()
        self.paused = False
        self.wake()

    def close(self):
        self.migration.stop()
        self.closed = self.engine.stopped = True
