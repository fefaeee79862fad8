"""Faults of use and of timing for real ranks, as threads or processes. Each must leave every pass right."""

import itertools
import os
import signal
from contextlib import contextmanager

import torch
import torch.distributed as dist
from slot_engine import SlotEngine
from thread_ranks import Engine, random_layout, wait_until

from eplb.worker import TaskPayload, TaskType, _vote


class OwnCommunication(SlotEngine):
    """It does not count its passes, and would not notice a split by itself."""

    def __call__(self):
        tables = [torch.empty_like(self.table) for _ in range(self.group.size())]
        dist.all_gather(tables, self.table, group=self.group)
        assert all(torch.equal(table, self.table) for table in tables), "the ranks serve different layouts"
        self.check()


ENGINES = {
    "own": OwnCommunication,
    "a2a": lambda group: Engine(group, layers=1, dispatch="static"),
    "ag": lambda group: Engine(group, layers=1, mode="ag", dispatch="static"),
}


def everywhere(engine, condition):
    flag = torch.tensor([int(bool(condition))])
    dist.all_reduce(flag, dist.ReduceOp.MIN, group=engine.group)
    return bool(flag)


@contextmanager
def migrating(engine, seed, opened=True):
    """The block runs when a plan's vote is open. After it the plan must be committed, with every pass right."""
    balancer = engine.balancer
    status = balancer.status()
    layout = random_layout(balancer._migration.live.layout.shape, engine.num_experts, seed)
    balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data={"layout": layout, "base_version": status["version"]}))
    if opened:
        wait_until(lambda: balancer._voter._vote.order.call == _vote.MEET)
        everywhere(engine, True)
    yield
    for _ in range(20_000):
        # Compared before the step, since a rank that waits here could not come to a meeting.
        if everywhere(engine, not balancer.status()["plan_pending"] and balancer.inbox.empty()):
            break
        engine()
        balancer.step()
    engine()
    assert balancer.status()["version"] > status["version"], balancer.status()
    assert balancer.status()["state"] == "running"


def step_wrongly(engine, culprit, calls):
    engine()
    for _ in range(calls if engine.rank == culprit else 1):
        engine.balancer.step()


def missed_at_the_meeting(engine, culprit):
    with migrating(engine, 1):
        step_wrongly(engine, culprit, 0)


def missed_earlier(engine, culprit):
    for _ in range(3):
        step_wrongly(engine, culprit, 0)
    with migrating(engine, 2):
        pass


def doubled(engine, culprit):
    step_wrongly(engine, culprit, 2)
    with migrating(engine, 3):
        pass


def paused_a_step_apart(engine, culprit):
    with migrating(engine, 4):
        engine()
        if engine.rank == culprit:
            engine.balancer.step()
        with engine.balancer.paused(weights_change=False):
            pass
        if engine.rank != culprit:
            engine.balancer.step()


MISUSES = [missed_at_the_meeting, missed_earlier, doubled, paused_a_step_apart]


def misuse(group, kind, misuses=MISUSES):
    for fault, culprit in itertools.product(misuses, {0, group.size() - 1}):
        engine = ENGINES[kind](group)
        with engine.attach(vote_every=32) as balancer:
            fault(engine, culprit)
            steps = balancer.status()["steps"]
            assert len(set(balancer._slots.membership.gather(steps))) == 1, "the ranks are not back in step"


def freeze_at(balancer, point, progress):
    """Stop this process just before or after its n-th message or call to the store. Returns the points passed."""
    passed, voter = [], balancer._voter

    def pass_point():
        passed.append(True)
        if len(passed) == point:
            progress(os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)

    def around(call):
        return lambda *arguments: (pass_point(), call(*arguments), pass_point())[1]

    voter.send, voter.decide, voter.wait_for_device = map(around, (voter.send, voter.decide, voter.wait_for_device))
    return passed


def on_a_process(progress):
    """Returns how often this rank was frozen."""
    _vote.LEAST_WAIT_SECONDS, _vote.MOST_PATIENCE = 0.05, 0.1
    group, freezes = dist.group.WORLD, 0
    for kind in ENGINES:
        misuse(group, kind)
    for culprit in {0, group.size() - 1}:
        for point in itertools.count(1):
            engine = ENGINES[list(ENGINES)[point % 3]](group)
            with engine.attach(vote_every=32) as balancer:
                passed = freeze_at(balancer, point, progress) if engine.rank == culprit else []
                with migrating(engine, 5, opened=False):
                    pass
                frozen = len(passed) >= point
                passed += [True] * point  # no freeze while closing
            freezes += frozen
            if everywhere(engine, not frozen) or point == 30:
                break
    return freezes
