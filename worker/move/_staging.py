"""The staging pool: experts come into it on the side stream, and leave it for their slots at a commit."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from eplb.core import InvalidArgumentError, TransferError
from eplb.worker._device import Device
from eplb.worker._engine import Engine
from eplb.worker.agree import Commit, Membership
from eplb.worker.move._peers import device_group, start_exchange
from eplb.worker.move._rows import RowFormat, copy_bytes
from eplb.worker.move._store import HostStore, find_hosts

SOURCES = ("host", "peer")
_DEFAULT_BYTES = 256 * 2**20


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
        fitting = (_DEFAULT_BYTES if staging_bytes is None else staging_bytes) // (row * self._halves)
        if staging_bytes is not None and fitting < self._halves:
            raise InvalidArgumentError(
                f"staging_bytes is {staging_bytes}, too small to move an expert. Give at least {row * self._halves**2}."
            )
        self.capacity = max(self._halves, min(fitting, layers * slots))
        self._pool = device.zeros((self._halves * self.capacity, row), torch.uint8)
        self._host_row = device.pinned((row,), torch.uint8) if checksum else None
        self.pool_bytes = self._pool.nbytes
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._tables: Any = None
        self._released = device.mark()
        self._seconds, self._timed_experts = 0.0, 0
        self.bytes_moved = 0

    @property
    def transfer_seconds(self) -> float:
        return self._seconds / self._timed_experts if self._timed_experts else 0.0

    def open(self, layout: np.ndarray, membership: Membership) -> None:
        """Get hold of the source of experts. All ranks call it together, while their slots hold `layout`."""
        raise NotImplementedError

    def refresh(self, layout: np.ndarray, weights_changed: bool) -> None:
        """Go on after the engine has used the slots. All ranks call it together."""
        self._released = self._device.mark()

    def release(self) -> None:
        """Let go of the large buffers. A staged commit can still be applied."""
        self._pool = self._pool.new_empty(0)

    def stage(self, commit: Commit) -> None:
        layers = sorted({move.layer for move in commit.moves})
        self._copies = []
        weights = {layer: self._engine.weights(layer) for layer in layers}
        # The pool and the spare tables are free when the last commit's copies have run, not when they were queued.
        with self._on_side(after=self._released):
            for layer in layers:
                self.formats[layer].check(weights[layer])
            self._tables = self._engine.prepare(commit.layout, layers)
            for index, move in enumerate(commit.arriving):
                self._copies += self.formats[move.layer].pairs(weights[move.layer], move.slot, self._pool[index])
        with self._timed(), self._on_side():
            self._fetch(commit)
        if not self.hosts:
            self._verify(commit)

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
        self._seconds += time.perf_counter() - began


class StoreStaging(Staging):
    """Experts come from the host store."""

    def open(self, layout: np.ndarray, membership: Membership) -> None:
        store = HostStore(self.formats, self._engine.num_experts, membership, find_hosts(membership))
        self._store: HostStore | None = store
        # Pinning the store itself would lock every expert in memory; a pinned copy of the pool is bounded.
        self._pinned = None if self._device.is_host else self._device.pinned(tuple(self._pool.shape), torch.uint8)
        self.refresh(layout, True)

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
            row = self._store.row(move.layer, move.expert)
            landing = (self._pool if self._pinned is None else self._pinned)[index, : len(row)]
            copy_bytes(landing, row)
            if self._pinned is not None:
                self._row(index, move.layer).copy_(landing, non_blocking=True)


class PeerStaging(Staging):
    """Experts come from the ranks that hold them. The pool's second half holds what this rank sends."""

    _halves = 2

    def open(self, layout: np.ndarray, membership: Membership) -> None:
        self._rank, self.hosts = membership.rank, find_hosts(membership)
        on_host = self._device.torch.type == "cpu" or membership.size == 1
        self._group = membership.new_gloo("experts") if on_host else device_group(membership, self._device.torch)
        self.refresh(layout, True)
        self._sends: list[tuple[torch.Tensor, int]] = []
        self._receives: list[tuple[torch.Tensor, int]] = []
        self._waits: list[Any] = []
        self._failure: RuntimeError | None = None

    def _fetch(self, commit: Commit) -> None:
        rank = self._rank
        self._receives = [(self._row(i, move.layer), move.sender) for i, move in enumerate(commit.arriving)]
        self._sends = []
        for index, move in enumerate((move for move in commit.moves if move.sender == rank), start=self.capacity):
            form, row = self.formats[move.layer], self._row(index, move.layer)
            form.pack(
                self._engine.weights(move.layer), commit.before[move.layer, rank].tolist().index(move.expert), row
            )
            if self._checksum:
                form.seal(row).copy_(form.checksum(self._download(row), move.expert))
            self._sends.append((row, move.rank))

    def exchange(self, commit: Commit) -> None:
        try:
            with self._device.side():
                self._waits = start_exchange(self._group, self._sends, self._receives)
        except RuntimeError as error:
            self._failure = error  # for the daemon thread: the forward pass must not raise

    def receive(self, commit: Commit) -> None:
        waits, failure, self._waits, self._failure = self._waits, self._failure, [], None
        try:
            if failure:
                raise failure
            with self._timed(), self._on_side():
                for work in waits:
                    work.wait()
        except RuntimeError as error:
            raise TransferError(f"the exchange with other ranks failed: {error}") from error
        self._verify(commit)


def make_staging(source: str, engine: Engine, device: Device, staging_bytes: int | None, checksum: bool) -> Staging:
    return (PeerStaging if source == "peer" else StoreStaging)(engine, device, staging_bytes, checksum)
