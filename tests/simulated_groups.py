"""Stores, gloo groups, shared memory and the vote's links on the simulated clock, for ranks that can die.

A thread's `host` is its rank's process, which has a `machine` and may `die()`.
"""

from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import msgpack
import simulated_threads
import torch
from greenlet import getcurrent
from simulated_threads import TIMEOUT, Clock, Condition, monotonic, sleep, within

from eplb.worker import _attach, _balancer, _daemon, _device, _membership, _memory, _slots, _staging, _vote_io


class Store:
    """A view of one group's keys. While its host is frozen calls wait, and then take effect however late it is."""

    def __init__(self, prefix="", store=None):
        self.keys, self.prefix = ({}, prefix) if store is None else (store.keys, f"{store.prefix}/{prefix}")

    def _reach(self, key):
        world = Clock.current
        if world.strikes("frozen store"):
            world.thaws_at = world.now + 8 * TIMEOUT * world.random()
        if world.thaws_at > world.now:
            sleep(world.thaws_at - world.now)
        return f"{self.prefix}/{key}"

    def check(self, keys):
        return all(self._reach(key) in self.keys for key in keys)

    def add(self, key, amount):
        key = self._reach(key)
        self.keys[key] = self.keys.get(key, 0) + amount
        return self.keys[key]

    def compare_set(self, key, expected, desired):
        if self.keys.get(key := self._reach(key), b"") == expected:
            self.keys[key] = desired
        return self.keys.get(key, expected)

    def set_default(self, key, value):
        return self.keys.setdefault(self._reach(key), value)


class EngineGroup:
    def __init__(self, store, rank, size):
        self.get_group_store, self.rank, self.size = lambda: store, lambda: rank, lambda: size


class Work:
    def __init__(self, gloo, row=None):
        self.gloo, self.row, self.done, self.torn = gloo, row, False, False

    def wait(self, timeout):
        gloo, deadline = self.gloo, monotonic() + timeout.total_seconds()
        while not (self.done or gloo.broken) and monotonic() < deadline:
            gloo.changed.wait(deadline - monotonic())
        if not self.done:
            gloo.broken = True  # for good, as the real one
            raise RuntimeError("timed out")


class Gloo:
    """A rank that dies in a gather has reached some of the others, and one that dies in a transfer half of the row."""

    def __init__(self, store, rank, size, timeout):
        self.rank, self.size, self.broken, self.changed = rank, size, False, Condition()
        self._gathers, self._posted, self._count = defaultdict(lambda: Work(self, {})), defaultdict(deque), 0
        self._members = store.set_default("members", {})
        if self._members.setdefault(rank, self) is not self:
            raise RuntimeError("the others would dial the address that an earlier group left in the store")
        self._tell_all(None, range(size) if len(self._members) == size else [])
        self._gathers[0].wait(timeout)

    def _tell_all(self, value, ranks):
        for peer in (self._members[rank] for rank in ranks):
            work = peer._gathers[self._count]
            work.row[self.rank] = value
            if len(work.row) == self.size or not self._count:
                work.done = not peer.broken
                peer.changed.notify_all()

    def gather(self, value):
        world, self._count = Clock.current, self._count + 1
        if dies := world.is_fatal("gather"):
            self._tell_all(value, [rank for rank in range(self.size) if world.random() < 0.5])
            getcurrent().host.die()
        if not (dies or self.broken):
            self._tell_all(value, range(self.size))
        return self._gathers[self._count]

    def _post(self, row, peer, sends):
        work, other = Work(self, row), self._members[peer]
        work.torn = Clock.current.is_fatal("transfer")
        if not (self.broken or other.broken):
            if waiting := other._posted[self.rank, not sends]:
                match = waiting.popleft()
                source, target = (row, match.row) if sends else (match.row, row)
                work.done = match.done = not (work.torn or match.torn)
                length = len(row) if work.done else 8
                target[:length] = source[:length]
                other.changed.notify_all()
            else:
                self._posted[peer, sends].append(work)
        if work.torn:
            getcurrent().host.die()
        return work

    def send(self, rows, peer, tag):
        return self._post(rows[0], peer, True)

    def recv(self, rows, peer, tag):
        return self._post(rows[0], peer, False)


def gather(membership, value):
    """In one round and without tensors, which would take most of a schedule's time."""
    work = membership.gloo.gather(msgpack.packb(value))
    membership.wait_for([work])
    return [msgpack.unpackb(work.row[rank]) for rank in range(membership.size)]


def map_memory(shared, label, size, path):
    process, files = getcurrent().host, Clock.current.files
    owner, data = files[int(path)] if path else (process, torch.zeros(size, dtype=torch.uint8))
    if owner.gone:
        return "no such file"
    assert owner.machine == process.machine
    shared.data, shared._path = data, str(len(files))
    files.append((process, data))
    return ""


class Tree:
    """Links that never break; `simulated_ranks` has those that do."""

    def __init__(self, membership, changed):
        self._rank, self._changed, self._process = membership.rank, changed, getcurrent().host
        self._vote, self._early, self._closed = None, [], False
        self._trees = membership.store.keys.setdefault(f"{membership.store.prefix}/trees", {})
        self._trees[self._rank] = self
        membership.gather(None)
        membership.gather(None)

    def start(self, vote):
        self._vote = vote
        for event in self._early:
            self._hear(event)

    def send(self, peer, message):
        tree = self._trees[peer]
        Clock.current.after(tree._process.latency, tree._process, tree._hear, (self._rank, message))

    def _hear(self, event):
        if self._vote is None:
            self._early.append(event)
        elif not self._closed:
            self._vote.hear(*event)
            self._changed.notify_all()

    def close(self):
        self._closed = True


class Device(_device.Device):
    def side(self, after=None):
        """Inference mode belongs to the real thread, so a simulated one must not wait inside it."""
        return nullcontext()


@contextmanager
def simulated():
    """Within the block, all that ranks share is the simulation's."""
    threads, no_member = simulated_threads, SimpleNamespace(NON_GROUP_MEMBER=None)
    dist = SimpleNamespace(PrefixStore=Store, ProcessGroupGloo=Gloo, GroupMember=no_member)
    polling = SimpleNamespace(monotonic=monotonic, sleep=lambda _: sleep(TIMEOUT / 20))
    patches = [
        patch.multiple(_balancer, threading=threads, queue=threads, time=threads),
        patch.multiple(_daemon, threading=threads),
        patch.multiple(_slots, time=threads),
        patch.multiple(_attach, Device=Device),
        patch.multiple(_vote_io, threading=threads, time=threads, Tree=Tree, within=within),
        patch.multiple(_membership, dist=dist, time=polling, within=within),
        patch.multiple(_membership.Membership, gather=gather),
        patch.multiple(_staging, dist=dist),
        patch.multiple(_memory, host_name=lambda: getcurrent().host.machine, machine_name=str, _own_nodes=list),
        patch.multiple(_memory, _cgroup_room=lambda: 1e9),
        patch.multiple(_memory, psutil=SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=1e9))),
        patch.multiple(_memory.SharedBytes, _map=map_memory),
        patch.dict("os.environ", EPLB_SCHEDULER=""),
    ]
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield
