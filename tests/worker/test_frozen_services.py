"""Neither the scheduler nor the host of the group's store can hold the ranks up by not answering."""

import socket
import threading
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import pytest
import torch.distributed as dist
from scheduler_kit import KEY
from thread_ranks import Engine, make_group, on_ranks, wait_until
from vote_faults import everywhere

from eplb.core import LayoutError, TransferError
from eplb.scheduler._options import Options
from eplb.scheduler._server import Daemon
from eplb.wire import parse_address
from eplb.wire._client import Session
from eplb.worker._membership import _meet


def small(group):
    return Engine(group, layers=1, spare_slots=1, dispatch="static")


def scheduler(key=KEY, port=0):
    return Daemon(("127.0.0.1", port), key.encode(), Options())


def replace_a_rank(address, fault, then):
    """After `fault`, two of three ranks regroup, and then a newcomer joins them."""
    two, three, left = dist.HashStore(), dist.HashStore(), threading.Event()
    options = {"scheduler": address, "auth_key": KEY, "interval": 1000}

    def body(group):
        engine = small(group)
        with ExitStack() as stack:
            balancer = stack.enter_context(engine.attach(**options))
            engine.meet()
            if not engine.rank:
                fault()
            engine.meet()
            if engine.rank < 2:
                try:
                    balancer.regroup(make_group(two, engine.rank, 2))
                    engine.serve(2)
                finally:
                    left.set()
                balancer.regroup(make_group(three, engine.rank, 3))
            else:
                left.wait(60)
                engine = small(make_group(three, 2, 3))
                balancer = stack.enter_context(engine.attach(**options))
            engine.serve(2)
            group.barrier().wait()
            then(balancer)

    on_ranks(3, body)


def test_no_regroup_or_join_waits_for_a_frozen_scheduler(monkeypatch):
    thawed, waited = threading.Event(), []

    def frozen(call):
        def waiting(*arguments):
            if threading.current_thread().daemon:
                thawed.wait()
            elif not thawed.is_set():
                waited.append(call.__name__)
            return call(*arguments)

        return waiting

    def freeze():
        for name in ("_open", "_request"):
            monkeypatch.setattr(Session, name, frozen(getattr(Session, name)))

    def thaw(balancer):
        thawed.set()
        wait_until(lambda: balancer.status()["connected"])

    with scheduler() as daemon, ExitStack() as stack:
        stack.callback(thawed.set)
        replace_a_rank(daemon.address, freeze, thaw)
    assert not waited


def test_a_scheduler_with_a_new_key_fails_no_regroup_or_join_and_is_shown_as_a_problem():
    with ExitStack() as stack:
        first = stack.enter_context(scheduler())

        def restart():
            first.close()
            stack.enter_context(scheduler("another-key-for-tests", parse_address(first.address)[1]))

        def is_told(balancer):
            wait_until(lambda: "keys differ" in balancer.status()["last_error"])
            assert balancer.status()["state"] == "running"

        replace_a_rank(first.address, restart, is_told)


class StoreHost:
    """A real TCPStore behind a relay that can stop passing bytes on, as its host does when it is frozen."""

    def __init__(self):
        self._running, self._sockets = threading.Event(), []
        self._running.set()
        own = socket.create_server(("127.0.0.1", 0))  # by itself it would listen on every address
        self._port = own.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1", self._port, is_master=True, wait_for_workers=False, master_listen_fd=own.detach()
        )

    def connect(self):
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return dist.TCPStore("127.0.0.1", listener.getsockname()[1], timeout=timedelta(seconds=60))

    def _accept(self, listener):
        with listener:
            ends = listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
        self._sockets += ends
        threading.Thread(target=self._relay, args=ends[::-1], daemon=True).start()
        self._relay(*ends)

    def _relay(self, source, target):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(4096):
                self._running.wait()
                target.sendall(data)

    @contextmanager
    def frozen(self, group):
        """For all ranks. It thaws after a minute, so that a call without a deadline fails the test and no more."""
        rescue = threading.Timer(60, self._running.set)
        group.barrier().wait()
        self._running.clear()
        group.barrier().wait()
        rescue.start()
        try:
            yield
            assert not self._running.is_set(), "a call waited until the store had thawed"
            group.barrier().wait()
        finally:
            rescue.cancel()
            self._running.set()

    def close(self):
        for each in self._sockets:
            with suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def host():
    yield (host := StoreHost())
    host.close()


@contextmanager
def impatient(balancer):
    """A short timeout only where it must run out, since a busy machine could miss it anywhere else."""
    balancer._slots.membership.timeout = 0.2
    yield
    balancer._slots.membership.timeout = 60


def on_two_ranks(host, body):
    on_ranks(2, lambda group: body(small(make_group(host.connect(), group.rank(), 2))))


def test_with_a_frozen_store_serving_goes_on_and_the_commit_follows_the_thaw(host, caplog):
    def body(engine):
        with engine.attach() as balancer:
            with host.frozen(engine.group):
                engine.send(engine.plan(1))
                while not everywhere(engine, "store cannot be reached" in caplog.text or balancer.moves):
                    engine.serve(1)
                with balancer.paused(weights_change=False):
                    pass
                engine.serve(2)
                assert balancer.status()["version"] == 0
            engine.serve_until(1)
            engine()

    on_two_ranks(host, body)


def test_with_a_frozen_store_a_reload_raises_and_its_weights_are_served_but_not_moved(host):
    def body(engine):
        with engine.attach(source="host") as balancer:
            with host.frozen(engine.group), impatient(balancer):
                with pytest.raises(TransferError, match="store did not answer"), balancer.paused():
                    engine.layers[0].dispatcher.load("down", engine.whole[0].down.mul_(-2))
                engine.serve(2)
                assert not balancer.health.may_move
            with balancer.paused():
                pass
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine()

    on_two_ranks(host, body)


def test_with_a_frozen_store_a_regroup_raises_and_one_with_another_store_succeeds(host):
    other = dist.HashStore()

    def body(engine):
        with engine.attach() as balancer, host.frozen(engine.group):
            with impatient(balancer), pytest.raises(TransferError, match="store did not answer"):
                balancer.regroup(engine.group)
            with pytest.raises(LayoutError, match="must not serve"):
                balancer.step()
            balancer.regroup(make_group(other, engine.rank, 2))
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine()

    on_two_ranks(host, body)


def test_with_a_frozen_store_attach_raises_and_succeeds_after_the_thaw(host):
    def body(engine):
        with host.frozen(engine.group):
            with pytest.raises(TransferError, match="store did not answer"):
                engine.attach(timeout=0.2)
            engine()
        with engine.attach():
            engine.serve(2)

    on_two_ranks(host, body)


def test_a_call_that_outlived_its_deadline_does_not_count_as_an_arrival():
    store = dist.HashStore()
    with pytest.raises(RuntimeError, match="not all 1 ranks came"):
        _meet(store, 1, timeout=0)
    assert _meet(store, 1, timeout=60) == 0
