"""The messages of the vote. Orders flow down a tree from rank 0, and answers are merged on their way up."""

from typing import NamedTuple

FAN_OUT = 4

# What an order calls for. A round runs IDLE, ASK, MEET, and HALT only if the meeting failed.
IDLE = 0  # say which commit you have staged
ASK = 1  # all have this commit: say where you are, and do not pass your next step
MEET = 2  # come to `position`, and stay there until you know the verdict
HALT = 3  # the ranks were not together: count your position afresh


class Order(NamedTuple):
    round: int = 1
    call: int = IDLE
    commit: int = 0
    readiness: int = 0
    position: int = 0
    won: int = 0  # the last round whose verdict was yes
    steps: int = 0  # the most that any rank has reported
    absent: int = -1  # a rank that missed the last round's meeting
    cut: bool = False  # set on the way down: a link towards rank 0 is broken


class Ballot(NamedTuple):
    """One rank's, or that of a whole branch."""

    round: int
    call: int
    commit: int = 0  # 0 says no
    readiness: int = 0
    position: int = 0
    passes: int = -1  # at a meeting, if the engine counts them
    steps: int = 0
    absent: int = -1
    apart: bool = False  # the no is because the ranks are not at one place


def parent_of(rank: int, fan_out: int = FAN_OUT) -> int | None:
    return (rank - 1) // fan_out if rank else None


def children_of(rank: int, size: int, fan_out: int = FAN_OUT) -> range:
    return range(rank * fan_out + 1, min((rank + 1) * fan_out + 1, size))


def merge(one: Ballot, other: Ballot) -> Ballot:
    apart = one.passes != other.passes
    return Ballot(
        one.round,
        one.call,
        one.commit if one.commit == other.commit and not apart else 0,
        min(one.readiness, other.readiness),
        max(one.position, other.position),
        one.passes,
        max(one.steps, other.steps),
        max(one.absent, other.absent),
        apart,
    )


def next_round(order: Order, answer: Ballot, won: bool = False) -> Order:
    steps = max(order.steps, answer.steps)
    return Order(order.round + 1, IDLE, won=order.round if won else order.won, steps=steps, absent=answer.absent)


def next_order(order: Order, answer: Ballot) -> Order | None:
    """What rank 0 orders once `answer` has come up. Only the store can turn a full meeting into a yes."""
    number, call, commit, readiness, _, won, steps, _, _ = order
    if call == IDLE:
        return Order(number, ASK, answer.commit, answer.readiness, 0, won, steps) if answer.commit else None
    if call == MEET and answer.apart:
        return Order(number, HALT, won=won, steps=steps)
    if not answer.commit:
        return next_round(order, answer)
    return Order(number, MEET, commit, readiness, answer.position + 1, won, steps) if call == ASK else None
