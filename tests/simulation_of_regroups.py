"""Seeded schedules in which ranks die, join, return, split and merge, between reloads, writes and moves.

The real attach, balancer, regroup, staging and host store work on tiny tensors. Three promises are checked:

- a rank that serves holds the newest weights that any rank has brought to its group, in the layout of all the others;
- every call ends within a few timeouts, by returning or with one of eplb's errors;
- a regroup that no fault disturbs succeeds, unless an expert is lost for good or two updates compete.

python tests/simulation_of_regroups.py --schedules 5000
python tests/simulation_of_regroups.py --first-seed 17 --schedules 1 --trace
"""

import argparse
import gc
import logging
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from simulated_groups import EngineGroup, Store, simulated
from simulated_threads import TIMEOUT, Clock, Condition, Thread, sleep

from eplb.core import EplbError, contiguous_layout
from eplb.worker import Engine, attach

LAYERS, EXPERTS, MOST_RANKS = 2, 6, 5
NUMBERS = np.arange(1, 1 + LAYERS * EXPERTS).reshape(LAYERS, EXPERTS)
# How often each is chosen, against the others.
EVENTS = {"serve": 2, "reload": 3, "write": 1, "lose": 1, "leave out": 2, "join": 2, "return": 3, "split": 2, "mix": 1}
FAULTS = "death", "frozen store"


class Model(NamedTuple):
    values: np.ndarray  # [layers, experts]: what all of an expert's weights are
    age: int = 0  # the number of the last update that changed it
    updates: frozenset = frozenset()


class Rank(Engine):
    """A process. Beside the engine's state it has what the simulation knows of it, to judge the runtime by."""

    num_experts, mode, latency, frozen_until = EXPERTS, "a2a", 0.001, 0.0

    def __init__(self, world):
        self.world, self.machine, self.name = world, world.pick(world.machines), len(world.ranks)
        self.slots, self.gone, self.passes_run = torch.full((LAYERS, world.width, 4), -1.0), False, 0
        self.balancer = self.model = self.team = None  # the last two as of the last call that returned
        self.has_copy = False  # whether its host's copy must be of `model`
        world.ranks.append(self)

    def __repr__(self):
        return f"{self.machine}{self.name}"

    def weights(self, layer):
        return {"w": self.slots[layer]}

    def take_counts(self, into):
        pass

    def passes(self):
        return self.passes_run

    def prepare(self, layout, layers):
        return layout.copy()

    def install(self, tables):
        if tables.shape != self.table.shape:
            raise ValueError("these are another group's tables")
        self.table = tables

    def regroup(self, group, layout):
        self.rank, self.table = group.rank(), layout.copy()

    def enter(self, group, model=None):
        if self.balancer:
            return self.balancer.regroup(group)
        self.start_layout = contiguous_layout(LAYERS, EXPERTS, group.size(), self.world.width)
        self.regroup(group, self.start_layout)
        if model:
            self.load(model)
        self.balancer = attach(self, group=group, **self.world.options)

    def wanted(self, model):
        return np.take_along_axis(model.values, self.table[:, self.rank], 1)[..., None]

    def load(self, model):
        self.slots.numpy()[:] = self.wanted(model)

    def reload(self, model, layout):
        with self.balancer.paused():
            if layout is not None:
                self.balancer.prepare_reload(layout)
            # A rank that holds no changed expert cannot know of the change until it has resumed.
            knows = not np.array_equal(self.wanted(model), self.wanted(self.model))
            self.model = model if knows else model._replace(age=self.model.age)
            self.load(model)
        self.model = model

    def run_pass(self):
        self.passes_run += 1
        sleep(0.01 * (1 + self.world.random()))
        self.balancer.step()

    def rest(self, weights_change):
        self.balancer.pause(weights_change)
        self.balancer.resume()

    def sure_experts(self):
        """`[layers, experts]`: those in a slot that no broken-off regroup was about to overwrite."""
        held = self.balancer.layout[:, self.balancer.status()["rank"]]
        held = np.where(self.balancer.health.unknown_slots, -1, held)
        return (held[..., None] == np.arange(EXPERTS)).any(1)

    def die(self):
        self.gone = True
        self.world.ended.notify_all()
        sleep(None)


class World(Clock):
    """One schedule. A team is the ranks of one group; several may serve at once, each by itself."""

    latency, frozen_until, gone = 0.0, 0.0, False  # of the thread that directs the ranks

    def __init__(self, seed, counts=None, events=tuple(EVENTS), faults=FAULTS, trace=False):
        super().__init__(seed, counts)
        pick = self.pick
        self.choices = [event for event in events for _ in range(EVENTS[event])]
        self.machines, self.width = pick(("a", "ab", "ab", "abcdefgh")), pick((3, 3, 4, 6))
        self.options = {"source": pick(("auto", "auto", "host", "peer")), "staging_bytes": pick((128, 256, None))}
        self.options |= {"checksum": pick((False, True)), "interval": pick((2, 64)), "timeout": TIMEOUT}
        self.death_rate = pick((0, 0.3, 0.6)) * ("death" in faults)  # for each call
        self.rates = {"frozen store": pick((0, 0, 0.004)) * ("frozen store" in faults)}
        self.ranks, self.teams, self.files, self.ended = [], [], [], Condition()
        self.thaws_at, self.fuse, self.dies_in, self.updates, self.trace = 0.0, 0, None, 0, trace

    def is_fatal(self, what):
        if what != self.dies_in:
            return False
        self.fuse -= 1
        self.counts[f"death in a {what}"] += not self.fuse
        return not self.fuse

    def shuffled(self, ranks):
        return sorted(ranks, key=lambda _: self.random())

    def on(self, ranks, what, call, gathers=0):
        """Returns the ranks on which `call` returned. With about as many `gathers` as it makes, one may die in it."""
        if gathers and self.random() < self.death_rate:
            self.dies_in, points = self.pick((*[("gather", gathers)] * 3, ("gather", 2 * gathers), ("transfer", 6)))
            self.fuse = 1 + int(self.random() * points * len(ranks))
        self.errors, ended, deadline = {}, set(), self.now + 5 * TIMEOUT

        def run(rank):
            try:
                call(rank)
            except EplbError as error:
                self.errors[rank] = error
            except Exception as error:
                self.fail(f"{what} raised {error!r}, which is not one of eplb's errors")
            ended.add(rank)
            self.ended.notify_all()

        for rank in ranks:
            Thread(partial(run, rank), rank).start()
        while not all(rank.gone or rank in ended for rank in ranks):
            if self.now >= deadline:
                self.fail(f"{what} hangs")
            self.ended.wait(max(deadline - self.now, 0))
        self.fuse, returned = 0, [rank for rank in ranks if not (rank.gone or rank in self.errors)]
        if self.trace and (what != "a pass" or returned != ranks):
            print(what, ranks, "dead:", [rank for rank in ranks if rank.gone], self.errors)
        return returned

    def check(self, ranks):
        for rank in ranks:
            if not np.array_equal(rank.table, ranks[0].table):
                self.fail("ranks serve different layouts")
            if (wrong := rank.slots.numpy()[rank.slots.numpy() != rank.wanted(rank.model)]).size:
                kind = "zeros" if not wrong.any() else "old weights" if wrong.min() > 0 else "garbage"
                self.fail(f"rank {rank} serves {kind}: {wrong[0]:g} for one of {rank.wanted(rank.model).ravel()}")

    def disband(self, ranks):
        self.teams = [team for team in self.teams if not set(team) & set(ranks)]

    def living(self):
        return [rank for rank in self.ranks if rank.balancer and not rank.gone]

    def forget_copies(self, ranks, model):
        """These ranks may fill their hosts' copies with `model`, also those that they share with another team."""
        for rank in self.living():
            if rank.machine in {each.machine for each in ranks} and not np.array_equal(rank.model.values, model.values):
                rank.has_copy = False

    def updated(self, model, where):
        self.updates += 1
        values = np.where(where, NUMBERS + 100 * self.updates, model.values)
        return Model(values, self.updates if np.any(where) else model.age, model.updates | {self.updates})

    def must_succeed(self, survivors):
        """Whether the ranks of one team have seen every update, and still have every expert."""
        for team in {id(rank.team): rank.team for rank in survivors}.values():
            ranks = [rank for rank in survivors if rank.team is team]
            seen = frozenset().union(*(rank.model.updates for rank in ranks))
            # Ranks that went on without these may have dropped what these have, and may be gone by now.
            is_last = not any(id(team) in rank.team.earlier for rank in survivors)
            if is_last and all(rank.model.updates <= seen for rank in survivors):
                has_all = np.any([rank.sure_experts() for rank in ranks], axis=0).all()
                if has_all or any(rank.has_copy and rank.sure_experts().any() for rank in ranks):
                    return True
        return False

    def regroup(self, survivors, newcomers=0):
        if not survivors:
            return
        newcomers = max(newcomers, -(-EXPERTS // self.width) - len(survivors))
        ranks = self.shuffled([*survivors, *(Rank(self) for _ in range(newcomers))])
        model = max((rank.model for rank in survivors), key=lambda model: model.age)
        model = model._replace(updates=frozenset().union(*(rank.model.updates for rank in survivors)))
        due, team = self.must_succeed(survivors), Team(ranks, [rank.team for rank in survivors])
        self.disband(ranks)
        self.forget_copies(ranks, model)
        for rank in survivors:
            rank.has_copy &= not any(id(rank.team) in other.team.earlier for other in survivors)
            rank.has_copy &= rank.model.updates == model.updates
        began, store = self.now, Store()
        returned = self.on(ranks, "regroup", lambda r: r.enter(EngineGroup(store, ranks.index(r), len(ranks))), 48)
        for rank in returned:
            rank.model, rank.team, rank.has_copy = model, team, self.options["source"] != "peer"
        self.check(returned)
        disturbed = self.thaws_at > began or any(rank.gone for rank in ranks)
        if returned == ranks:
            self.teams.append(team)
            self.counts["regroups"] += 1
            self.counts["merges"] += len({id(each) for each in team.parents}) > 1
        elif not disturbed:
            self.counts["refused regroups"] += 1
            if due:
                self.fail(f"a regroup failed although no expert was lost: {next(iter(self.errors.values()))}")
        else:
            self.counts["broken-off regroups"] += 1
            self.after_failure([rank for rank in self.living() if rank in self.errors])
            if self.random() < 0.7:
                sleep(max(self.thaws_at - self.now, 0))
                self.regroup([rank for rank in self.living() if rank in ranks])

    def after_failure(self, ranks):
        if self.random() < 0.3:
            weights_change = self.random() < 0.3
            if self.on(ranks, "a pause between groups", lambda rank: rank.rest(weights_change)) != ranks:
                self.fail(f"a pause after a failed regroup raised: {self.errors}")
            for rank in ranks if weights_change else []:
                rank.model, rank.has_copy = self.updated(rank.model, False), False
        for rank in ranks:
            if rank.balancer.health.may_serve:
                self.fail("a rank may serve after a failed regroup")

    def other_layout(self, team):
        return np.array(self.shuffled(range(EXPERTS)))[team[0].balancer.layout]

    def serve(self, team):
        balancer, layout = team[0].balancer, self.other_layout(team)
        for rank in team:
            rank.balancer.propose(layout)
        before = balancer.moves
        for _ in range(self.pick((2, 5, 9))):
            if self.on(team, "a pass", Rank.run_pass, 2) != team:
                sleep(TIMEOUT / 2)  # until the engine has noticed; a transfer may still be waiting for the dead rank
                return self.disband(team)
            self.check(team)
        self.counts["moves"] += balancer.moves - before

    def reload(self, team, model):
        self.forget_copies(team, model)
        layout = self.other_layout(team) if self.random() < 0.25 else None
        for rank in team:
            rank.model = rank.model._replace(updates=model.updates)
        returned = self.on(team, "reload", lambda rank: rank.reload(model, layout), 20 if layout is None else 45)
        for rank in team:
            rank.has_copy = rank in returned and self.options["source"] != "peer"
        self.check(returned)
        self.counts["reloads" if returned == team else "broken-off reloads"] += 1
        if any(rank.gone or not rank.balancer.health.may_serve for rank in team):
            self.disband(team)

    def happen(self, event):
        living = self.shuffled(self.living())
        if event == "return" or not self.teams:
            return self.regroup(living[:MOST_RANKS])
        team = self.pick(self.teams)
        ranks, model = self.shuffled(team), team[0].model
        self.counts[event] += 1
        match event:
            case "serve":
                self.serve(team)
            case "reload":
                model = self.updated(model, self.pick((True, True, self.pick(NUMBERS.ravel()) == NUMBERS)))
                for each in list(self.teams) if self.random() < 0.3 else [team]:
                    self.reload(each, self.updated(each[0].model, False)._replace(values=model.values, age=model.age))
            case "write":  # to whole layers: no copy can be known to be stale if only dead ranks were written to
                model = self.updated(model, self.pick((True, np.arange(LAYERS)[:, None] == 1)))
                for rank in team:
                    rank.load(model)
                    rank.model, rank.has_copy = model, False
            case "lose" | "leave out":
                ranks[0].gone = event == "lose"
                self.disband(team)
                self.regroup(ranks[1:])
            case "join":
                self.regroup(ranks, min(self.pick((1, 1, 2)), MOST_RANKS - len(ranks)))
            case "split":
                self.regroup(ranks[: len(ranks) // 2])
                self.regroup(ranks[len(ranks) // 2 :])
            case "mix":
                self.regroup(living[: self.pick((1, 2, 3))], self.pick((0, 1)))

    def direct(self):
        model, store, rates, self.rates = Model(NUMBERS), Store(), self.rates, {}
        team = Team([Rank(self) for _ in range(self.pick((2, 3, 3, 4, 4)))], [])
        if self.on(team, "attach", lambda r: r.enter(EngineGroup(store, team.index(r), len(team)), model)) != team:
            self.fail(f"attach failed: {self.errors}")
        for rank in team:
            rank.model, rank.team, rank.has_copy = model, team, self.options["source"] != "peer"
        self.teams, self.rates = [team], rates
        for _ in range(6):
            self.happen(self.pick(self.choices))
        self.rates, self.death_rate = {}, 0
        sleep(max(self.thaws_at - self.now, 0))
        self.happen("return")
        for team in self.teams[-1:]:
            self.serve(team)

    def run(self):
        director = Thread(self.direct, self)
        director.start()
        try:
            while not director.dead:
                self.turn()
        finally:
            self.end()


class Team(list):
    def __init__(self, ranks, parents):
        super().__init__(ranks)
        self.parents = parents
        self.earlier = {id(each) for each in parents}.union(*(each.earlier for each in parents))


def simulate(seeds, **options):
    """Raises ViolationError at the first broken promise; returns how often each thing happened."""
    counts = Counter()
    logging.disable()
    try:
        with simulated():
            for seed in seeds:
                World(seed, counts, **options).run()
    finally:
        logging.disable(logging.NOTSET)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--events", nargs="+", choices=EVENTS, default=list(EVENTS), help="only these")
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=FAULTS, help="only these")
    parser.add_argument("--trace", action="store_true", help="print each call and how it ended")
    args = parser.parse_args()
    gc.freeze()  # or each collection walks all of torch
    total, began, end = Counter(), time.process_time(), args.first_seed + args.schedules
    for first in range(args.first_seed, end, 500):
        seeds = range(first, min(first + 500, end))
        total += simulate(seeds, events=args.events, faults=args.faults, trace=args.trace)
        done, seconds = seeds.stop - args.first_seed, time.process_time() - began
        print(f"{done} schedules kept every promise, in {seconds:.0f} CPU-seconds: {dict(total)}", flush=True)
