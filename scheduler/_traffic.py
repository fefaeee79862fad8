"""A window's traffic as a few single steps, each weighted by how many steps it stands for."""

from dataclasses import dataclass

import numpy as np

from eplb.wire import LARGE_STEP, PHASES

_MOST_RARE = 8
_MOST_WINDOWS_KEPT = 8
_GAPS_KEPT = 3  # large steps that are this many times overdue have ended
_UNEXPLAINED = 1.5  # times the tokens that the samples account for


@dataclass(frozen=True)
class Traffic:
    total: np.ndarray  # [layers, experts] tokens in all steps
    steps: np.ndarray  # [steps, layers, experts]
    weights: np.ndarray  # [steps]
    phases: np.ndarray  # [steps] 0 if unknown, or 1 + the place in PHASES
    large: np.ndarray  # [steps] far above the window's median step

    @classmethod
    def from_samples(cls, total: np.ndarray, samples: np.ndarray, steps: int) -> "Traffic":
        """For ranks that say nothing of the steps between their samples."""
        busy = samples[samples.any((1, 2))]
        if not len(busy):
            busy = total[None] / steps
        weights, large = np.full(len(busy), steps / len(busy)), np.zeros(len(busy), bool)
        explained = busy.mean(0) * steps
        if total.sum() > _UNEXPLAINED * explained.sum():
            # The samples missed large steps. All that is known of those is their sum.
            busy = np.concatenate([busy, np.maximum(total - explained, 0)[None]])
            weights, large = np.append(weights, 1.0), np.append(large, True)
        return cls(total, busy, weights, np.zeros(len(busy), np.uint8), large)

    @classmethod
    def from_steps(
        cls, total: np.ndarray, samples: dict[int, np.ndarray], rare: dict[int, np.ndarray], phase_tokens: np.ndarray
    ) -> "Traffic":
        """Steps of one phase and size class stand for all of that kind, however many of them the sample caught.

        `samples` are whole steps by position. `rare` has only the tokens of the ranks that singled a step out.
        `phase_tokens` is `[1 + phases, steps]`; a step is in the phase that most of its tokens are in.
        """
        tokens, phases = phase_tokens.sum(0), phase_tokens.argmax(0)
        rare = {at: part for at, part in rare.items() if at not in samples}
        rest = np.maximum(total - sum(samples.values()) - sum(rare.values()), 0)
        rest = rest / rest.sum() if rest.any() else total / total.sum()
        known = dict(samples)
        mostly_known = [at for at, part in rare.items() if 2 * part.sum() >= tokens[at]]
        for at in sorted(mostly_known, key=lambda at: (-tokens[at], at))[:_MOST_RARE]:
            known[at] = rare[at] + rest * max(tokens[at] - rare[at].sum(), 0)

        busy = tokens > 0
        large = tokens > LARGE_STEP * np.median(tokens[busy])
        kinds = np.where(busy, phases + (len(PHASES) + 1) * large, -1)
        chosen: list[tuple[int, float, np.ndarray]] = []
        for kind in np.unique(kinds[busy]):
            members = np.flatnonzero(kinds == kind)
            found = {at: step for at, step in known.items() if kinds[at] == kind and step.any()}
            found = found or {int(members[0]): rest * tokens[members].mean()}
            weight = tokens[members].sum() / sum(step.sum() for step in found.values())
            chosen += [(at, weight, step) for at, step in found.items()]
        positions, weights, steps = map(np.array, zip(*sorted(chosen, key=lambda each: each[0]), strict=True))
        return cls(total, steps, weights, phases[positions].astype(np.uint8), large[positions])

    def with_large_steps_of(self, other: "Traffic", share: float) -> "Traffic":
        """This traffic with `other`'s large steps, at `share` of their weight, in place of its own."""
        own, theirs = ~self.large, other.large
        removed = np.tensordot(self.weights[self.large], self.steps[self.large], 1)
        added = share * np.tensordot(other.weights[theirs], other.steps[theirs], 1)
        return Traffic(
            np.maximum(self.total - removed, 0) + added,
            np.concatenate([self.steps[own], other.steps[theirs]]),
            np.concatenate([self.weights[own], share * other.weights[theirs]]),
            np.concatenate([self.phases[own], other.phases[theirs]]),
            np.concatenate([self.large[own], other.large[theirs]]),
        )


class LargeSteps:
    """Spreads large steps over the windows between them, or plans would swing between prefill and decode."""

    def __init__(self) -> None:
        self._last: Traffic | None = None
        self._age = 0  # in windows, like the gap between the last two that had any
        self._gap = 1

    def spread(self, traffic: Traffic) -> Traffic:
        self._age += 1
        if traffic.large.any():
            self._gap = min(self._age, _MOST_WINDOWS_KEPT) if self._last else 1
            self._last, self._age = traffic, 0
        if self._last is None or self._age >= min(_GAPS_KEPT * self._gap, _MOST_WINDOWS_KEPT):
            return traffic
        windows = max(self._gap, self._age + 1)
        return traffic if windows == 1 else traffic.with_large_steps_of(self._last, 1 / windows)
