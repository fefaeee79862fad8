"""The staging pool: experts come into it on the side stream, and leave it for their slots at a commit."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from eplb.core import InvalidArgumentError, TransferError

from ._device import BACKENDS, Device
from ._engine import Engine
from ._host_store import HostStore, find_hosts
from ._membership import Membership
from ._migration import Commit
from ._rows import RowFormat, as_bits, copy_bytes, in_format, private_format

log = logging.getLogger("eplb.worker")


SOURCES = ("host", "peer")
DEFAULT_STAGING_BYTES = 256 * 2**20

Transfers = Sequence[tuple[torch.Tensor, int]]


def _kind(name: str, tensor: torch.Tensor) -> tuple[Any, ...]:
    return name, tensor.shape, tensor.dtype, private_format(tensor)


class Staging:
    """What both weight sources share. All of its memory is allocated here, at the start."""

    hosts: Sequence[int] | None = None
    _halves = 1

    def __init__(self, engine: Engine, device: Device, staging_bytes: int | None, checksum: bool) -> None:
        self._engine, self._device, self._checksum = engine, device, checksum
        layers, _, slots = np.shape(engine.start_layout)
        self.formats = [RowFormat(engine.weights(layer)) for layer in range(layers)]
        self.expert_bytes = max(form.expert_bytes for form in self.formats)
        row = max(form.size for form in self.formats)
        fitting = (DEFAULT_STAGING_BYTES if staging_bytes is None else staging_bytes) // (row * self._halves)
        if staging_bytes is not None and fitting < self._halves:
            raise InvalidArgumentError(
                f"staging_bytes is {staging_bytes}, too small to move an expert. Give at least {row * self._halves**2}."
            )
        self.capacity = max(self._halves, min(fitting, layers * slots))
        self._pool = device.zeros((self._pool_rows(), row), torch.uint8)
        self._host_row = device.pinned((row,), torch.uint8) if checksum else None
        # A slot in a private format is written from a buffer of that format. Layers that are alike share them.
        self._formatted: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        for layer in range(layers):
            for name, part in engine.weights(layer).items():
                if (form := private_format(part[0])) is not None and _kind(name, part[0]) not in self._formatted:
                    plain = device.zeros(tuple(part[0].shape), part[0].dtype)
                    self._formatted[_kind(name, part[0])] = [in_format(plain, form) for _ in range(self.capacity)]
        self.pool_bytes = self._pool.nbytes + sum(one.nbytes for kind in self._formatted.values() for one in kind)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._tables: Any = None
        self._released = device.mark()
        # Only commits that were applied count, or plans that were dropped would make moves look dear.
        self._staged_seconds, self._seconds, self._timed_experts = 0.0, 0.0, 0
        self.bytes_moved = 0

    def _pool_rows(self) -> int:
        return self.capacity

    @property
    def transfer_seconds(self) -> float:
        return self._seconds / self._timed_experts if self._timed_experts else 0.0

    def open(self, layout: np.ndarray, membership: Membership, keep: bool = False) -> None:
        """Get hold of the source of experts. All ranks call it together, while their slots hold `layout`.

        It may be called again, with other ranks. A host store stays as it is if every rank passes `keep`.
        """
        raise NotImplementedError

    def stored(self, layer: int, expert: int) -> torch.Tensor | None:
        """The expert's row in host memory, if there is a host store."""
        return None

    def refresh(self, layout: np.ndarray, weights_changed: bool) -> None:
        """Go on after the engine has used the slots. All ranks call it together."""
        self._released = self._device.mark()

    def release(self) -> None:
        """Let go of the large buffers. A staged commit can still be applied."""
        self._pool, self._formatted = self._pool.new_empty(0), {}

    def stage(self, commit: Commit) -> None:
        layers = sorted({move.layer for move in commit.moves})
        self._copies, self._staged_seconds = [], 0.0
        # The pool and the spare tables are free when the last commit's copies have run, not when they were queued.
        with self._on_side(after=self._released):
            for layer in layers:
                self.formats[layer].check(self._engine.weights(layer))
            self._tables = self._engine.prepare(commit.layout, layers)
        with self._timed(), self._on_side():
            self._fetch(commit)
        if not self.hosts:
            self._make_ready(commit)

    def _make_ready(self, commit: Commit) -> None:
        """Once the experts are in the pool: check them, and list the copies so that `apply` has only those to do."""
        self._verify(commit)
        weights = {layer: self._engine.weights(layer) for layer in {move.layer for move in commit.arriving}}
        with self._on_side():
            for index, move in enumerate(commit.arriving):
                for name, live, staged in self.formats[move.layer].parts(
                    weights[move.layer], move.slot, self._pool[index]
                ):
                    if (form := private_format(live)) is None:
                        self._copies.append((as_bits(live), as_bits(staged)))
                    else:
                        buffer = self._formatted[_kind(name, live)][index]
                        self._copies.append((live, buffer.copy_(in_format(staged, form), non_blocking=True)))

    def _fetch(self, commit: Commit) -> None:
        raise NotImplementedError

    def exchange(self, commit: Commit) -> None:
        """Only rank-to-rank transfer has anything to exchange."""

    def receive(self, commit: Commit) -> None:
        """Only rank-to-rank transfer has anything to wait for."""

    def apply(self, commit: Commit) -> None:
        with self._timed(), torch.inference_mode():
            for live, staged in self._copies:
                live.copy_(staged, non_blocking=True)
            self._engine.install(self._tables)
        self._released, self._copies = self._device.mark(), []
        if commit.arriving:
            self._seconds += self._staged_seconds
            self._timed_experts += len(commit.arriving)
        self.bytes_moved += sum(self.formats[move.layer].expert_bytes for move in commit.arriving)

    def _row(self, index: int, layer: int) -> torch.Tensor:
        return self._pool[index, : self.formats[layer].size]

    def _download(self, row: torch.Tensor) -> torch.Tensor:
        assert self._host_row is not None
        with self._on_side():
            return self._host_row[: len(row)].copy_(row, non_blocking=True)

    def _verify(self, commit: Commit) -> None:
        for index, move in enumerate(commit.arriving if self._checksum else []):
            form = self.formats[move.layer]
            with self._timed():
                row = self._download(self._row(index, move.layer))
                intact = torch.equal(form.seal(row), form.checksum(row, move.expert))
            if not intact:
                raise TransferError(f"expert {move.expert} of layer {move.layer} arrived with a wrong checksum.")

    @contextmanager
    def _on_side(self, after: Any = None) -> Iterator[None]:
        try:
            with self._device.side(after):
                yield
        finally:
            self._device.finish()

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._staged_seconds += time.perf_counter() - began


class StoreStaging(Staging):
    """Experts come from the host store."""

    _store: HostStore | None = None
    _pinned: torch.Tensor | None = None

    def open(self, layout: np.ndarray, membership: Membership, keep: bool = False) -> None:
        hosts, kept = find_hosts(membership), all(membership.gather(keep and self._store is not None))
        if kept and self._store:
            self._store.regroup(membership, hosts)
        else:
            self._store = None  # first, so that the host need not hold two
            self._store = HostStore(self.formats, self._engine.num_experts, membership, hosts)
        # Pinning the store itself would lock every expert in memory; a pinned copy of the pool is bounded.
        if self._pinned is None and not self._device.is_host:
            self._pinned = self._device.pinned(tuple(self._pool.shape), torch.uint8)
        self.refresh(layout, not kept)

    def stored(self, layer: int, expert: int) -> torch.Tensor | None:
        return self._store.rows[layer][expert] if self._store else None

    def refresh(self, layout: np.ndarray, weights_changed: bool) -> None:
        super().refresh(layout, weights_changed)
        if weights_changed and self._store:
            self._store.fill(self._engine, layout, self._device, self._checksum)

    def release(self) -> None:
        super().release()
        self._store = self._pinned = None

    def _fetch(self, commit: Commit) -> None:
        assert self._store is not None
        for index, move in enumerate(commit.arriving):
            row = self._store.rows[move.layer][move.expert]
            landing = (self._pool if self._pinned is None else self._pinned)[index, : len(row)]
            copy_bytes(landing, row)
            if self._pinned is not None:
                self._row(index, move.layer).copy_(landing, non_blocking=True)


def check_transfer_group(group: Any, membership: Membership, device: torch.device) -> None:
    """Refuse an engine's group that cannot carry experts, then connect its ranks. All ranks call it together."""

    def check() -> None:
        if (group.rank(), group.size()) != (membership.rank, membership.size):
            raise InvalidArgumentError(
                f"this is rank {membership.rank} of {membership.size}, but rank {group.rank()} of {group.size()} in "
                "transfer_group. Make it of the expert-parallel ranks, in their order."
            )
        backends = dist.get_backend_config(group)
        if f"{device.type}:{BACKENDS[device.type]}" not in backends.split(","):
            raise InvalidArgumentError(
                f"transfer_group has the back ends {backends}, but weights on {device.type} need "
                f"{BACKENDS[device.type]}. Leave it out to send through host memory."
            )

    membership.together(check)
    # A group's first call must include every rank. It also connects each pair and allocates their buffers now.
    greetings = torch.zeros(membership.size, device=device)
    dist.all_to_all_single(torch.empty_like(greetings), greetings, group=group)


def start_exchange(group: Any, sends: Transfers, receives: Transfers) -> list[Any]:
    """Start one batch of `(row, rank within group)`; returns what to wait for."""
    if type(group) is dist.ProcessGroupGloo:  # unknown to torch.distributed's functions
        gloo: Any = group
        return [gloo.recv([row], peer, 0) for row, peer in receives] + [
            gloo.send([row], peer, 0) for row, peer in sends
        ]
    operations = [
        dist.P2POp(call, row, dist.get_global_rank(group, peer), group)
        for call, transfers in ((dist.irecv, receives), (dist.isend, sends))
        for row, peer in transfers
    ]
    return dist.batch_isend_irecv(operations) if operations else []


class PeerStaging(Staging):
    """Experts come from the ranks that hold them.

    They travel over gloo, through pinned memory: a second device communicator that ran beside the engine's could
    deadlock with it. An engine's `transfer_group` sends from device to device, in line with the forward passes.
    """

    _halves = 2

    def __init__(
        self, engine: Engine, device: Device, staging_bytes: int | None, checksum: bool, transfer_group: Any
    ) -> None:
        self._transfer_group = transfer_group
        self._through_host = transfer_group is None and not device.is_host
        super().__init__(engine, device, staging_bytes, checksum)

    def _pool_rows(self) -> int:
        return self.capacity * (1 if self._through_host else 2)

    def open(self, layout: np.ndarray, membership: Membership, keep: bool = False) -> None:
        self._rank, self.hosts = membership.rank, find_hosts(membership)
        # The engine's group serves once: a second opening means that it broke, or that the ranks have changed.
        given, self._transfer_group = self._transfer_group, None
        direct = all(membership.gather(given is not None))
        if direct:
            check_transfer_group(given, membership, self._device.torch)
        elif given is not None:
            log.warning("not every rank has a transfer_group, so experts travel through host memory")
        self._group = given if direct else membership.new_gloo("experts")
        self._through_host = not direct and not self._device.is_host
        # What arrives, and then what this rank sends.
        shape = 2 * self.capacity, self._pool.shape[1]
        self._wire = self._device.pinned(shape, torch.uint8) if self._through_host else self._pool
        self.refresh(layout, True)
        self._sends: list[tuple[torch.Tensor, int]] = []
        self._receives: list[tuple[torch.Tensor, int]] = []
        self._waits: list[Any] = []
        self._exchanged: Any = None
        self._failure: RuntimeError | None = None

    def release(self) -> None:
        super().release()
        self._wire, self._sends, self._receives = self._pool, [], []

    def _fetch(self, commit: Commit) -> None:
        rank, sizes = self._rank, [form.size for form in self.formats]
        self._receives = [(self._wire[i, : sizes[move.layer]], move.sender) for i, move in enumerate(commit.arriving)]
        self._sends = []
        for index, move in enumerate((move for move in commit.moves if move.sender == rank), start=self.capacity):
            form, row = self.formats[move.layer], self._wire[index, : sizes[move.layer]]
            form.pack(
                self._engine.weights(move.layer), commit.before[move.layer, rank].tolist().index(move.expert), row
            )
            if self._checksum:
                self._device.finish()
                form.seal(row).copy_(form.checksum(row if row.is_cpu else self._download(row), move.expert))
            self._sends.append((row, move.rank))

    def exchange(self, commit: Commit) -> None:
        try:
            self._waits = start_exchange(self._group, self._sends, self._receives)
            if not self._wire.is_cpu:
                # This makes the forward stream wait, not the host. So the transfer starts after the last pass and
                # ends before the next, and never holds the device while one of the engine's collectives needs it.
                for work in self._waits:
                    work.wait()
                self._waits, self._exchanged = [], self._device.mark()
        except RuntimeError as error:
            self._failure = error  # for the daemon thread: the forward pass must not raise

    def receive(self, commit: Commit) -> None:
        waits, failure, self._waits, self._failure = self._waits, self._failure, [], None
        try:
            if failure:
                raise failure
            with self._timed(), self._on_side(after=self._exchanged):
                for work in waits:
                    work.wait()
                for index, (row, _) in enumerate(self._receives if self._through_host else []):
                    self._pool[index, : len(row)].copy_(row, non_blocking=True)
        except RuntimeError as error:
            raise TransferError(f"the exchange with other ranks failed: {error}") from error
        self._make_ready(commit)


def make_staging(
    source: str, engine: Engine, device: Device, staging_bytes: int | None, checksum: bool, transfer_group: Any = None
) -> Staging:
    if source == "peer":
        return PeerStaging(engine, device, staging_bytes, checksum, transfer_group)
    if transfer_group is not None:
        raise InvalidArgumentError('transfer_group carries experts only with source="peer". Pass that too.')
    return StoreStaging(engine, device, staging_bytes, checksum)
