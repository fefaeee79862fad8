"""The one driver of the runtime inside an engine. An engine's adapter only says what its methods are."""

import enum
import logging
from collections.abc import Callable, Iterable, Mapping
from functools import partial, wraps
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from eplb.core import EplbError, InvalidArgumentError
from eplb.integrations.plugin._interface import Releases
from eplb.integrations.plugin._own_scheduler import OwnScheduler
from eplb.integrations.plugin._settings import EmbeddedSettings, RuntimeSettings as RuntimeSettings
from eplb.integrations.plugin.tables import SlotEngine
from eplb.wire import key_in_environment
from eplb.worker import Balancer, Membership, MoveOptions, attach, find_hosts, rank_and_size
from eplb.worker.native import agreed_wake_cost, measure_wake_cost

log = logging.getLogger("eplb.plugin")

# Ranks finish loading a large model minutes apart, and a first start compiles the planner.
_START_SECONDS = 1800.0
_CLOSE_SECONDS = 1.0  # vLLM kills a worker 5 s after it has asked it to stop


class Role(enum.Enum):
    """What a method of the engine is to eplb."""

    BUILD = enum.auto()  # returns a model whose weights are not read yet; the first is the one to balance
    LOAD = enum.auto()  # the weights are final when it returns
    WARM_UP = enum.auto()  # passes before it has returned are neither counted nor disturbed
    PASS = enum.auto()  # runs a forward pass, an idle rank's too
    STEP = enum.auto()  # the engine's own balancing after a pass, which is replaced. The engine may skip it
    UPDATE = enum.auto()  # writes or reads weights in bulk on all ranks, and the model is whole again afterwards
    PARTIAL_UPDATE = enum.auto()  # the same, but more may follow before the next pass
    SLEEP = enum.auto()  # puts the device's memory away
    SHUTDOWN = enum.auto()


class Pass(NamedTuple):
    counts: bool
    phase: str | None = None


class Method(NamedTuple):
    """`describe` gets the method's arguments.

    For a PASS it gives a `Pass`, or None if this call runs none. For a STEP it may give a better one. For a SLEEP it
    says whether the weights are dropped. For a BUILD it gets the model instead, and gives refusals.
    """

    role: Role
    owner: object
    name: str
    describe: Callable[..., Any] = lambda *_, **__: None


def methods(role: Role, owner: object, *names: str) -> list[Method]:
    return [Method(role, owner, name) for name in names]


class Model(NamedTuple):
    """One job's share of this rank."""

    engine: SlotEngine
    group: Any  # of its expert-parallel ranks
    kernel: str  # that computes the experts, for the log
    nodes: int = 1
    groups: int = 1  # the router's
    replica: int | None = None  # each of these is None where the engine has only one
    stage: int | None = None
    draft: bool = False


class Adapter(Protocol):
    """Facts about one rank of an engine. It calls nothing of the runtime."""

    releases: Releases

    def refusals(self, settings: RuntimeSettings) -> Mapping[str, object]:
        """Whether each applies, by the words that follow "cannot run with" and say what mends it."""

    def start_methods(self) -> Iterable[Method]:
        """The LOAD, and the BUILD and WARM_UP if there are any."""

    def serving_methods(self) -> Iterable[Method]:
        """All the others. Asked once the weights are loaded, like what follows."""

    @property
    def device(self) -> torch.device: ...

    def models(self, settings: RuntimeSettings, wake_cost: int) -> list[Model]: ...

    def host_address(self) -> str:
        """Asked only if the ranks are on several hosts."""


def refuse(refusals: Mapping[str, object]) -> None:
    for reason, applies in refusals.items():
        if applies:
            raise InvalidArgumentError(f"EPLB_PLUGIN=runtime cannot run with {reason}")


def _own_wake_cost(device: torch.device) -> int:
    try:
        return measure_wake_cost(device)
    except RuntimeError as error:  # as when memory is short; it only tunes plans, so the engine must still start
        log.warning("the cost of waking a replica could not be timed on %s, and counts as 0: %s", device, error)
        return 0


class Driver:
    """Keeps one process's balancers in step with its passes, reloads and sleeps. Made before the weights load.

    The balancers start out paused. A pause ends with an update, or at the latest when a pass begins. So no order of
    reload, sleep and wake calls can let a pass run on stale tables, or a move bring old weights back.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._settings = adapter, RuntimeSettings.from_environment()
        self._engines: dict[Balancer, SlotEngine] = {}
        self._away: dict[Balancer, np.ndarray] = {}  # the layouts to return to after a reload
        self._unstepped: Pass | None = None  # a pass that no step has followed yet
        self._own_scheduler: OwnScheduler | None = None
        self._built = False
        with adapter.releases.looking_inside():
            refuse(adapter.refusals(self._settings))
            self._warm = Role.WARM_UP not in self._take_hold(adapter.start_methods(), Role.LOAD)

    def _take_hold(self, listed: Iterable[Method], *needed: Role) -> set[Role]:
        roles = set()
        for method in listed:
            original = getattr(method.owner, method.name)
            around = partial(getattr(self, f"_around_{method.role.name.lower()}"), original, method.describe)
            setattr(method.owner, method.name, _as_function(around, original))
            roles.add(method.role)
        if missing := [role.name for role in needed if role not in roles]:
            raise TypeError(f"its adapter names no {missing[0]} method")
        return roles

    def _around_build(self, build: Any, refusals: Any, /, *args: Any, **kwargs: Any) -> Any:
        model, first, self._built = build(*args, **kwargs), not self._built, True
        with self._adapter.releases.looking_inside():
            refuse(refusals(model) if first else {})
        return model

    def _around_load(self, load: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapter, settings = self._adapter, self._settings
        settings.check_key_and_files(first_rank := not rank_and_size(None)[0])
        if first_rank and (warning := adapter.releases.warning):
            log.warning(warning)
        result, self._built = load(*args, **kwargs), True
        with adapter.releases.looking_inside():
            self._take_hold(adapter.serving_methods(), Role.PASS, Role.STEP, Role.PARTIAL_UPDATE, Role.SHUTDOWN)
            device = adapter.device
        everyone = Membership(None, _START_SECONDS)
        contact = [settings.scheduler, None] if settings.scheduler else self._start_scheduler(everyone)
        # On an accelerator, a replica that gets a few tokens costs more to read than it saves. Plans must know that.
        needed = device.type != "cpu" or settings.dispatch == "level"
        wake_cost = agreed_wake_cost(everyone, lambda: _own_wake_cost(device)) if needed else 0
        with adapter.releases.looking_inside():
            models = adapter.models(settings, wake_cost)
        for model in models:
            model.engine.wake_cost = wake_cost
            self._attach(model, *contact)
        return result

    def _start_scheduler(self, everyone: Membership) -> list[Any]:
        """Returns its address and its key."""
        # With a container for each rank, loopback does not reach the others even on one machine.
        shares_loopback = len(set(find_hosts(everyone))) == 1

        def start() -> list[Any]:
            if everyone.rank:
                return []
            host = "127.0.0.1" if shares_loopback else self._adapter.host_address()
            own = self._own_scheduler = OwnScheduler(EmbeddedSettings.from_environment().given, host)
            # A key from the environment is there on every rank, and need not cross the network.
            return [own.address, None if own.key == key_in_environment() else own.key]

        return everyone.gather(everyone.together(start))[0]

    def _attach(self, model: Model, scheduler: str, key: str | None) -> None:
        engine, settings, shape = model.engine, self._settings, model.engine.start_layout.shape
        parts = [f"{word}{index}" for word, index in (("dp", model.replica), ("pp", model.stage)) if index is not None]
        job = "-".join([settings.job, *parts, *["draft"] * model.draft])
        balancer = attach(
            engine,
            scheduler,
            auth_key=key,
            job=job,
            group=model.group,
            nodes=model.nodes if shape[1] % model.nodes == 0 else 1,
            groups=model.groups if engine.num_experts % model.groups == 0 else 1,
            layout=settings.saved_layout(job, shape, draft=model.draft, stage=model.stage is not None),
            # An engine's first copy of an expert is the one that every loader fills.
            replicas="fill",
            **{name: getattr(settings, name) for name in MoveOptions.model_fields},
        )
        balancer.pause(weights_change=False)
        self._engines[balancer] = engine
        if engine.rank == 0:
            log.info("eplb balances job %s: %d layers on %d ranks with %d slots each", job, *shape)
            log.info("eplb found the expert kernel %s in job %s", model.kernel, job)

    def _around_warm_up(self, warm_up: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = warm_up(*args, **kwargs)
        self._warm = True
        self._resume()
        return result

    def _around_pass(self, run: Any, describe: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._warm and (coming := describe(*args, **kwargs)):
            self._step()
            self._resume()
            for balancer, engine in self._engines.items():
                balancer.check_may_serve()
                engine.passes_started += 1
            self._unstepped = coming
        return run(*args, **kwargs)

    def _around_step(self, _: Any, describe: Any, /, *args: Any, **kwargs: Any) -> None:
        if self._unstepped:
            self._unstepped = describe(*args, **kwargs) or self._unstepped
            self._step()

    def _step(self) -> None:
        """Each pass gets exactly one, however often the engine asks."""
        if ended := self._unstepped:
            self._unstepped = None
            for balancer in self._engines:
                balancer.step(*ended)

    def _around_partial_update(self, update: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._prepare_reload()
        return update(*args, **kwargs)

    def _around_update(self, update: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._prepare_reload()
        try:
            result = update(*args, **kwargs)
        except Exception:
            try:
                self._resume()  # the ranks on which it worked are waiting for this one
            except EplbError as error:
                log.error("after a failed update of the weights: %s", error)
            raise
        self._resume()
        return result

    def _around_sleep(self, sleep: Any, drops_weights: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Whatever loads dropped weights expects the first order.
        (self._prepare_reload if drops_weights(*args, **kwargs) else self._pause)()
        return sleep(*args, **kwargs)

    def _pause(self) -> None:
        self._step()
        if running := [balancer for balancer in self._engines if not balancer.health.paused]:
            self._wait_for_device()
        for balancer in running:
            balancer.pause(weights_change=False)

    def _prepare_reload(self) -> None:
        """Loaders assume the order in which they first filled the slots, and an update may cover only some tensors."""
        if all(balancer.health.reloading for balancer in self._engines):
            return
        self._resume()  # a sleep may have wiped the tables
        self._pause()
        for balancer, engine in self._engines.items():
            self._away.setdefault(balancer, balancer.layout)
            balancer.prepare_reload(engine.start_layout)
        self._wait_for_device()

    def _resume(self) -> None:
        """After a reload, the experts return to their places in the background."""
        if not (self._warm and (paused := [balancer for balancer in self._engines if balancer.health.paused])):
            return
        self._wait_for_device()
        for balancer in paused:
            balancer.resume()
            if (away := self._away.pop(balancer, None)) is not None:
                balancer.propose(away)
        self._wait_for_device()

    def _wait_for_device(self) -> None:
        # Host sync, only around a pause: an engine may serve on one stream and reload on another.
        for device in {engine.device for engine in self._engines.values() if engine.device.type != "cpu"}:
            torch.get_device_module(device).synchronize(device)

    def _around_shutdown(self, shut_down: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The other ranks may be gone already and the device broken, and the engine's own shutdown must still run."""
        for part in (*(each for each in self._engines if not each.health.paused), self._own_scheduler):
            try:
                if part:
                    part.close(_CLOSE_SECONDS)
            except Exception as error:
                log.warning("eplb did not close in good order: %r", error)
        return shut_down(*args, **kwargs)


def _as_function(call: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """Only a function becomes a method when it is put on a class."""
    return wraps(like)(lambda *args, **kwargs: call(*args, **kwargs))
