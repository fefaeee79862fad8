"""How the ranks decide, at one and the same step, to commit. No torch and no I/O."""

from collections.abc import Callable, Sequence

from eplb.worker.agree._migration import Migration, Readiness

# Starts an element-wise MIN over the ranks, and returns the call that waits for the result.
MinReduce = Callable[[Sequence[int]], Callable[[], Sequence[int]]]


class Vote:
    """A ballot every `every` steps, and at every step while any rank has a plan; the verdict is read a step later."""

    def __init__(self, migration: Migration, reduce: MinReduce, every: int, on_failure: Callable[[str], None]) -> None:
        self._migration, self._reduce, self._every, self._on_failure = migration, reduce, every, on_failure
        self._verdict: Callable[[], Sequence[int]] | None = None
        self._next_ballot = 1
        self.steps = 0
        self.failed = False

    def step(self) -> None:
        self.steps += 1
        if self._verdict is not None:
            self._migration.settle(self._read_verdict(), self.steps)
        if self.steps >= self._next_ballot and not self.failed:
            commit, readiness = self._migration.freeze(self.steps)
            try:
                self._verdict = self._reduce((commit, -commit, readiness, -bool(self._migration.pending_plan)))
            except RuntimeError as error:
                self._migration.settle(self._fail(error), self.steps)

    def cancel(self) -> None:
        """Let the open ballot lapse. Every rank must call it at the same step."""
        if self._verdict is not None:
            self._read_verdict()
            self._migration.settle(Readiness.EMPTY, self.steps)

    def _read_verdict(self) -> Readiness:
        verdict, self._verdict = self._verdict, None
        assert verdict is not None
        try:
            # Wait rather than poll: a poll could show the verdict to two ranks at different steps.
            lowest, negated_highest, readiness, negated_busy = verdict()
        except RuntimeError as error:
            return self._fail(error)
        self._next_ballot = self.steps + (0 if negated_busy else self._every - 1)
        return Readiness(readiness) if lowest == -negated_highest != 0 else Readiness.EMPTY

    def _fail(self, error: RuntimeError) -> Readiness:
        self.failed = True
        self._on_failure(f"the vote failed, because a rank died or stopped calling step(): {error}")
        return Readiness.EMPTY
