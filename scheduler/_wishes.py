"""What an operator has asked of a job, and what becomes of it when the engine restarts or regroups."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from eplb.core import replica_counts, used_slots
from eplb.scheduler._windows import Window, name_ranks

_HISTORY = 8


@dataclass(frozen=True, eq=False)
class Wishes:
    """All that is worth keeping through a restart of the scheduler. Replaced whole at each change.

    After a regroup a layout here may lack experts. It is completed when the ranks are sent to it.
    """

    paused: bool = False
    drained: tuple[int, ...] = ()
    goal: np.ndarray | None = None  # a layout to reach, whatever it gains
    goal_name: str = ""
    history: tuple[np.ndarray, ...] = ()  # the layouts that a rollback returns to, newest last
    instance: int | None = None  # the start of the engine that the goal and the history belong to
    members: tuple[int, ...] = ()  # who its ranks were

    def aiming_at(self, goal: np.ndarray | None, name: str = "") -> "Wishes":
        return replace(self, goal=goal, goal_name=name)

    def remembering(self, layout: np.ndarray) -> "Wishes":
        if self.history and np.array_equal(self.history[-1], layout):
            return self
        return replace(self, history=(*self.history, layout)[-_HISTORY:])

    def for_ranks_of(self, window: Window) -> "Wishes":
        """The same wishes in the numbering of `window`'s ranks, less those that were meant for another engine."""
        members, shape = window.members, (window.layers, len(self.members), window.slots)
        layouts = [layout for layout in (self.goal, *self.history) if layout is not None]
        same_engine = self.instance == window.instance and all(
            layout.shape == shape and layout.max() < window.experts for layout in layouts
        )
        if same_engine and members == self.members:
            return self
        if not (same_engine and all(members)):
            # The ranks own the layout, so one that they have emptied stays drained if the scheduler forgot why.
            drained = tuple(sorted({*self.drained, *window.empty_ranks}))
            return Wishes(self.paused, drained, instance=window.instance, members=members)
        numbers = {member: rank for rank, member in enumerate(self.members)}
        was = np.array([numbers.get(member, -1) for member in members])
        return Wishes(
            self.paused,
            tuple(np.flatnonzero(np.isin(was, self.drained)).tolist()),
            history=tuple(np.where(was[:, None] >= 0, layout[:, was].astype(np.int64), -1) for layout in self.history),
            instance=window.instance,
            members=members,
        )


def is_ready(layout: np.ndarray, window: Window, drained: Sequence[int]) -> bool:
    """Whether `layout` has every expert, nothing on the drained ranks, and all slots of the others in use."""
    in_use = np.arange(window.slots) < used_slots(window.layout)[:, None, None]
    up = ~np.isin(np.arange(window.ranks), drained)[:, None]
    return bool(((layout >= 0) == (in_use & up)).all() and replica_counts(layout, window.experts).all())


def drain_obstacle(window: Window, drained: Sequence[int]) -> str:
    """Why these ranks cannot all be empty, or nothing."""
    if not drained:
        return ""
    if max(drained) >= window.ranks:
        return f"there is no rank {max(drained)}; the job has ranks 0 to {window.ranks - 1}."
    unable = [rank for rank, report in window.reports.items() if not report.can_drain]
    if unable and not set(drained) <= set(window.empty_ranks):
        if not any(window.members):
            return f"eplb on {name_ranks(unable)} is too old to leave slots empty. Upgrade it and restart the engine."
        return "this engine cannot leave a rank without experts (Engine.can_drain). Restart it on fewer ranks instead."
    up, slots = window.ranks - len(drained), int(used_slots(window.layout).min())
    if not up:
        return "no rank would be left to serve."
    if (missing := window.experts - up * slots) > 0:
        return (
            f"{missing} slot{'s are' if missing > 1 else ' is'} missing in a layer: {up} x {slots} slots would be left "
            f"for {window.experts} experts. Drain fewer ranks, or start the engine with {-(-window.experts // up)} "
            "slots a rank."
        )
    return ""
