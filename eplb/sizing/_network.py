"""Seconds that collectives take over two tiers: the links inside a node, and the network between nodes."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from eplb.sizing._device import DeviceProfile

Amount = np.ndarray | float


@dataclass(frozen=True)
class Group:
    """`size` ranks, each `stride` devices after the last. Such groups tile an instance of `devices`."""

    device: DeviceProfile
    devices: int
    size: int
    stride: int = 1

    @cached_property
    def per_node(self) -> int:
        """Groups that do not line up with the nodes straddle them, and the smallest piece sets the pace."""
        if self.devices <= self.device.devices_per_node:
            return self.size
        if self.device.devices_per_host and self.stride == 1:  # a rack is so large that few groups straddle two
            return min(self.size, self.device.devices_per_node)
        return max(math.gcd(self.size * self.stride, self.device.devices_per_node) // self.stride, 1)

    @property
    def nodes(self) -> float:
        return self.size / self.per_node

    def all_gather(self, total_bytes: Amount) -> Amount:
        """Also a reduce-scatter; an all-reduce is one of each. The ranks of a node share what crosses the network."""
        if self.size == 1:
            return 0.0
        inside, between = self._seconds_per_byte()
        device = self.device
        inside *= device.link / (device.collective or device.link)
        per_byte = inside * (1 - 1 / self.per_node) + between * (1 - 1 / self.nodes) / self.per_node
        measured = device.collective_us and self.nodes == 1
        return (1e-6 * device.collective_us if measured else self._latency(kernels=1)) + total_bytes * per_byte

    def all_to_all(self, token_bytes: Amount, top_k: int, peak: Amount, merged: Amount) -> Amount:
        """Each rank sends `token_bytes` to `top_k` experts, and the busiest gets `peak` times the mean.

        Throughput kernels (where `merged`) send a token once to each node that it needs, then once to each rank.
        Low-latency kernels send it straight to every expert.
        """
        if self.size == 1:
            return 0.0
        inside, between = self._seconds_per_byte()
        copies = np.where(merged, reach(self.size, top_k, peak), top_k * peak)
        near, far = copies * (self.per_node - 1) / self.size, copies * (1 - 1 / self.nodes)
        if self.device.one_fabric:
            per_byte = near * inside + far * between
        else:
            # A node's load is the mean of its ranks', so it strays less.
            node_peak = 1 + (peak - 1) / math.sqrt(self.per_node)
            near = np.where(merged, copies * (1 - 1 / self.per_node), near)
            far = np.where(merged, reach(self.nodes, top_k, node_peak) * (1 - 1 / self.nodes), far)
            per_byte = np.maximum(near * inside, far * between)
        return self._latency(kernels=2) + token_bytes * per_byte

    def _seconds_per_byte(self) -> tuple[float, float]:
        device = self.device
        links = (self.per_node - 1) / (device.devices_per_node - 1) if device.full_mesh and self.per_node > 1 else 1
        return 1e-9 / (device.node_gb_per_s * device.link * links), 1e-9 / (device.network_gb_per_s * device.link)

    def _latency(self, kernels: int) -> float:
        device = self.device
        hops = math.log2(self.per_node) * device.node_latency_us + math.log2(self.nodes) * device.network_latency_us
        return 1e-6 * (kernels * device.kernel_us + hops)


def reach(targets: float, top_k: int, peak: Amount) -> Amount:
    """Copies that the busiest of `targets` receives for each token of one sender, when no token comes twice."""
    return targets * (1 - (1 - np.minimum(peak / targets, 1)) ** top_k)
