"""Who the ranks are, and how they reach each other beside the engine's own communication."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import msgpack
import torch
import torch.distributed as dist

from eplb.core import EplbError, InvalidArgumentError, TransferError

_Result = TypeVar("_Result")
_MET, _ABANDONED = b"met", b"abandoned"


def rank_and_size(group: Any) -> tuple[int, int]:
    """This rank's place in `group`: None is the world, or this process alone without torch.distributed."""
    if group is None:
        return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InvalidArgumentError("this process is not in the expert-parallel group. Only members take part.")
    return group.rank(), group.size()


def _store_of(group: Any) -> Any:
    """The key space that the members of `group` share. It is the group's own, so torch need not know the group."""
    if group is None and not dist.is_initialized():
        return dist.HashStore()
    group = group or dist.group.WORLD
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    return dist.distributed_c10d._get_process_group_store(group)  # noqa: SLF001  torch 2.6


def _meet(store: Any, size: int, timeout: float, first: int = 0) -> int:
    """The number of a meeting that all members came to.

    The store numbers the meetings and holds each one's outcome, written once. So a rank that came in vain, or not
    at all, is in step with the others at the next one.
    """
    deadline = time.monotonic() + timeout
    for meeting in itertools.count(first):
        outcome = f"{meeting}/outcome"
        if store.check([outcome]):
            continue
        if store.add(f"{meeting}/arrivals", 1) == size:
            store.compare_set(outcome, b"", _MET)
        while not store.check([outcome]) and time.monotonic() < deadline:
            time.sleep(0.002)
        if store.compare_set(outcome, b"", _ABANDONED) == _MET:
            return meeting
        if time.monotonic() >= deadline:
            break
    raise RuntimeError(f"not all {size} ranks came within {timeout:g} s")


class Membership:
    """The expert-parallel ranks at one meeting, with a store and a gloo group of their own.

    The group is built directly: `new_group` would need the ranks outside the group to take part, or to have made
    equally many groups.
    """

    def __init__(self, group: Any, timeout: float) -> None:
        self.engine_group, self.timeout = group, timeout
        self.rank, self.size = rank_and_size(group)
        self._meeting, self._broken, self._breaks_mended = -1, False, 0
        shared = dist.PrefixStore("eplb", _store_of(group))
        try:
            first = _meet(shared, self.size, timeout)
            self.store = dist.PrefixStore(str(first), shared)
            self.gloo = self.new_gloo("meetings")
        except RuntimeError as error:
            raise TransferError(
                f"rank {self.rank} waited in vain for the others to attach or regroup: {error}"
            ) from error

    def new_gloo(self, name: str) -> Any:
        """Another gloo group of these ranks, for traffic that must not queue behind the first's."""
        store = dist.PrefixStore(f"{name}/{self._meeting}", self.store)
        return dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=self.timeout))

    @contextmanager
    def jointly(self) -> Iterator[None]:
        """A block that all ranks enter together, later than `attach`. If one stays away, the others raise.

        They meet in the store first, since a gloo group does not survive a wait in vain. One that broke is made anew.
        """
        try:
            if self._broken:
                self.store.add("breaks", 1)
            self._meeting = _meet(dist.PrefixStore("again", self.store), self.size, self.timeout, self._meeting + 1)
            self._broken = True  # until the block has ended well
            if (breaks := self.store.add("breaks", 0)) != self._breaks_mended:
                self.gloo, self._breaks_mended = self.new_gloo("meetings"), breaks
        except RuntimeError as error:
            raise TransferError(
                f"rank {self.rank} waited in vain for the others: {error}. Every rank must make the same call, "
                "between the same two forward passes."
            ) from error
        yield
        self._broken = False

    def gather(self, value: Any) -> list[Any]:
        """Every rank's plain data, by rank."""
        packed = msgpack.packb(value)
        try:
            length, largest = torch.tensor([len(packed)], device="cpu"), dist.AllreduceOptions()
            largest.reduceOp = dist.ReduceOp(dist.ReduceOp.MAX)
            self.gloo.allreduce([length], largest).wait()
            longest = int(length)
            mine = torch.frombuffer(bytearray(packed.ljust(longest, b"\0")), dtype=torch.uint8)
            parts = [torch.empty_like(mine) for _ in range(self.size)]
            self.gloo.allgather([parts], [mine]).wait()
        except RuntimeError as error:
            raise TransferError(
                f"rank {self.rank} waited in vain for the others: {error}. Every rank must make the same call."
            ) from error
        readers = [msgpack.Unpacker(max_buffer_size=0) for _ in parts]
        for reader, part in zip(readers, parts, strict=True):
            reader.feed(part.numpy())
        return [reader.unpack() for reader in readers]

    def together(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` and wait for the other ranks. If it fails on any, it fails on all, so that none hangs."""
        try:
            result = action()
        except Exception as error:
            self.gather(str(error) or repr(error))
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise EplbError(f"rank {rank} failed: {failure}")
        return result

    def check_same(self, settings: dict[str, Any]) -> None:
        first, *others = self.gather(settings)
        for rank, theirs in enumerate(others, start=1):
            for name, value in first.items():
                if theirs.get(name) != value:
                    raise InvalidArgumentError(
                        f"the ranks differ in {name}: {value} on rank 0, but {theirs.get(name)} on rank {rank}. "
                        "It must be the same on all."
                    )
