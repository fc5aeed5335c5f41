"""This process as a member of the cluster.

One thread beats: it keeps our presence in etcd and renews the read lease, and never waits for the disk.
Another takes the role that etcd gives us, as leader or follower, and then the next.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

import tenacity

from veildex.errors import AlreadyExistsError, StateError, UnavailableError, VeildexError
from veildex_server.cluster.checks import Checks, RemovedError
from veildex_server.cluster.etcd import Etcd
from veildex_server.cluster.follower import Follower
from veildex_server.cluster.leader import Leader
from veildex_server.cluster.lease import ReadLease, clock
from veildex_server.cluster.links import for_log
from veildex_server.cluster.peers import Peers
from veildex_server.cluster.registry import PRESENCE_S, ClusterView, Head, Names, Registry
from veildex_server.engine.replica import ReplicaEngine
from veildex_server.settings import ClusterSettings

_log = logging.getLogger(__name__)
_BEAT_S = 0.25
_PROMPT_S = 0.02
_FLUX_S = 1.0  # For so long after a change of leader, a member that has no role looks for one promptly.
_ETCD_AT_START_S = 10.0
_NAME_FREED_S = PRESENCE_S + 4  # Our last process may have been killed just now, while etcd held an election.
_ABSTAIN_S = 2.0  # after resigning, so that another holder comes first
_UNFIT_DELAY_S = 1.0  # so that a member whose folder is whole comes first
_SUCCESSION_S = 5.0
_LAST_WRITES_S = 5.0


class Member:
    def __init__(
        self,
        settings: ClusterSettings,
        engine: ReplicaEngine,
        peers: Peers,
        first_tokens: Callable[[], bytes],
    ) -> None:
        self.name, self.view = settings.member, ClusterView()
        self.lease = ReadLease(lambda: engine.last_commit)
        self.role: Leader | Follower | None = None
        self.fatal: VeildexError | None = None  # The server should stop with this.
        self.leader_changes = 0
        self._settings, self._engine, self._peers, self._first_tokens = settings, engine, peers, first_tokens
        self._etcd, self._checks = Etcd(settings), Checks(settings, engine, peers.secret_proof)
        self._threads: list[threading.Thread] = []
        self._looking, self._stopping = threading.Lock(), threading.Event()
        self._is_retiring, self._may_claim_at, self._changed_at = False, 0.0, 0.0
        self._last_epoch, self._last_complaint = 0, ""
        self._trouble: Exception | None = None

    @property
    def trouble(self) -> str:
        """Why the last beat failed, if it did."""
        return for_log(self._trouble) if self._trouble else ""

    # Starting and stopping

    def join(self, address: str, has_tokens: bool) -> None:
        """Found the cluster or be admitted to it. The folder is left as it is if that is refused."""
        self._checks.require_own_folder()
        self._registry = Registry(self._etcd, self._settings.name, self.name, address, self._peers)
        attempts = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            stop=tenacity.stop_after_delay(_ETCD_AT_START_S),
            wait=tenacity.wait_fixed(_BEAT_S),
            reraise=True,
        )
        attempts(self._enter, has_tokens)
        for run in (self._beat, self._take_roles):
            self._threads.append(threading.Thread(target=run, name="cluster", daemon=True))
            self._threads[-1].start()

    def _enter(self, has_tokens: bool) -> None:
        engine, checks, view = self._engine, self._checks, self._registry.read()
        if not checks.may_found(view.head):
            head = checks.require_member(view.head, engine.position)
            checks.require_ancestor(head, engine.position, self._registry)
        view = self._take_name()
        if checks.may_found(view.head):
            view = self._registry.found(self._first_head(), replacing=view)
        try:
            checks.require_joinable(checks.require_member(view.head, engine.position), has_tokens)
        except VeildexError:
            self._registry.leave()
            raise
        self._name_folder()

    def _take_name(self) -> ClusterView:
        give_up_at = time.monotonic() + _NAME_FREED_S
        while not (view := self._registry.enter()).has_us:
            if time.monotonic() > give_up_at:
                raise AlreadyExistsError(
                    f"a member named {self.name!r} is running already, at {view.addresses.get(self.name)}; "
                    "give each its own --member"
                )
            time.sleep(_BEAT_S)
        return view

    def _name_folder(self) -> str:
        if not self._engine.identity or self._engine.identity.member != self.name:
            self._engine.name_member(self.name)
        assert self._engine.identity
        return self._engine.identity.folder_id

    def _first_head(self) -> Head:
        members = {self.name: self._name_folder()}
        return Head(
            secrets.token_hex(8), self._peers.secret_proof, version("veildex"), members, Names(members)
        )

    def retire(self) -> None:
        """Lead no more, before stopping. It goes on following, so that calls in hand can be answered."""
        self._is_retiring = True
        if isinstance(leader := self.role, Leader):
            if leader.successors():
                with suppress(UnavailableError):
                    self._hand_over(leader, "it is stopping")
            else:
                leader.hand_over("it is stopping", _LAST_WRITES_S)

    def close(self) -> None:
        self._stopping.set()
        self.lease.end()
        if self._threads:
            self._threads[0].join()
            with suppress(VeildexError):  # The leader then waits out our lease, as if we had been killed.
                self._registry.leave()
            while self._threads[1].is_alive():
                self._end_role("it is stopping")
                self._threads[1].join(_PROMPT_S)
        self._etcd.close()

    # The beat

    def _beat(self) -> None:
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                if not (self.view.has_us and self._registry.keep_alive()):
                    self._registry.enter()
                self.look()
                trouble = None
            except Exception as error:
                trouble = error
            before, self._trouble = self._trouble, trouble
            if type(trouble) is not type(before):  # Its text changes with each node that is tried.
                _log.log(
                    logging.ERROR if trouble else logging.INFO, "%s", self.trouble or "etcd is in use again"
                )
            self._stopping.wait(max(began + _BEAT_S - time.monotonic(), _PROMPT_S))

    def look(self) -> ClusterView:
        """Read etcd, and act on it as far as that needs no waiting."""
        with self._looking:
            position, asked_at = self._engine.position, clock()
            view = self._registry.read()
            try:
                head = self._checks.require_member(view.head, position)
            except VeildexError as error:
                self.view = ClusterView()
                if isinstance(error, RemovedError):
                    self.fatal = error
                self._end_role("etcd no longer knows it")
                raise
            self._note(view)
            if self._is_holder(view) and head.number:
                self.lease.offer(head.number, asked_at)
            if self._engine.has_prepared(head.position):  # The leader may have died before it could say so.
                self._engine.settle(head.position)
            if role := self.role:
                role.observe(view)
            if isinstance(role, Leader) and role.ended_because and view.epoch == role.epoch:
                self._registry.release(role.epoch)  # The role's own thread may be waiting for the disk.
            return view

    def _note(self, view: ClusterView) -> None:
        if view.epoch != self.view.epoch:
            self._changed_at = time.monotonic()
        self.view = view
        if view.epoch not in (0, self._last_epoch):
            self.leader_changes += bool(self._last_epoch)
            self._last_epoch, self._may_claim_at = view.epoch, 0.0

    def _is_holder(self, view: ClusterView) -> bool:
        head = view.head
        return bool(head and view.has_us and self.name in head.holders and self._checks.is_listed(head))

    # Roles

    def _take_roles(self) -> None:
        while not self._stopping.is_set():
            try:
                self._take_role()
            except Exception as error:
                if not self.trouble:
                    self._complain(for_log(error))
            finally:
                self.role = None
            is_in_flux = time.monotonic() - self._changed_at < _FLUX_S
            self._stopping.wait(_PROMPT_S if is_in_flux else _BEAT_S)

    def _complain(self, complaint: str) -> None:
        if complaint != self._last_complaint and not self._stopping.is_set():
            _log.warning("%s", complaint)
        self._last_complaint = complaint

    def _take_role(self) -> None:
        view = self.look()
        assert view.head
        self._engine.settle(view.head.position).result()
        if view.leader == self.name:  # from a term or a process of ours that is over
            if view.has_us:
                self._registry.release(view.epoch)
        elif view.leader in view.addresses:
            if view.has_us:
                self._follow(view)
        elif not view.leader and self._may_claim(view):
            self._claim(view)

    def _follow(self, view: ClusterView) -> None:
        assert view.head
        self._checks.require_ancestor(view.head, self._engine.position, self._registry)
        self.role = follower = Follower(self._engine, self._peers, view)
        self._complain(f"not following {view.leader!r}: {follower.run()}")
        self._changed_at = time.monotonic() if follower.has_heard else self._changed_at

    def _may_claim(self, view: ClusterView) -> bool:
        assert view.head
        is_current = self._is_holder(view) and self._engine.position == view.head.position
        may_be_outdone = bool(view.running_holders - {self.name})
        if not is_current or self._is_retiring or (may_be_outdone and time.monotonic() < self._may_claim_at):
            return False
        if may_be_outdone and (self._engine.damaged_galleries or self._engine.writes_stopped):
            self._stopping.wait(_UNFIT_DELAY_S)
        return True

    def _claim(self, seen: ClusterView) -> None:
        with self._looking:  # Or the beat might show the new leader a view from before its election.
            view = self._registry.claim(seen)
            if view.leader != self.name or view.head_revision != seen.head_revision:
                return
            self.role = leader = Leader(self.name, self._engine, self._registry, view)
            self._note(view)
        _log.info("this member leads the cluster")
        try:
            self._engine.lead(leader)
            leader.run(self._first_tokens)
        finally:
            leader.resign("it has failed")
            _log.info("this member has ceased to lead, as %s", leader.ended_because)
            self._engine.cease_leading()
            if self._last_epoch == leader.epoch:
                self._may_claim_at = time.monotonic() + _ABSTAIN_S
            self._registry.release(leader.epoch)

    def _end_role(self, because: str) -> None:
        if isinstance(role := self.role, Leader):
            role.resign(because)
        elif role:
            role.stop()

    # What an administrator may ask of the leader

    def _leading(self) -> Leader:
        if isinstance(role := self.role, Leader):
            return role
        raise UnavailableError(f"{self.name!r} has ceased to lead; try again")

    def _hand_over(self, leader: Leader, because: str) -> None:
        leader.hand_over(because)
        give_up_at = time.monotonic() + _SUCCESSION_S
        while self.view.epoch <= leader.epoch:
            if time.monotonic() > give_up_at:
                raise UnavailableError("the leader has stepped down, but no other has taken over yet")
            time.sleep(_PROMPT_S)

    def step_down(self) -> None:
        leader = self._leading()
        if not leader.successors():
            raise StateError(f"no member but {self.name!r} is running and up to date, so none can take over")
        self._hand_over(leader, "it was asked to")

    def remove(self, name: str) -> None:
        if name != self.name:
            return self._leading().remove(name)
        self.step_down()
        raise UnavailableError(f"{name!r} has handed over the lead so that it can be removed; try again")

    def why_not_serving(self) -> str:
        view, role = self.view, self.role
        if self.trouble or not view.head:
            return self.trouble or "it is starting"
        if isinstance(role, Follower) and role.has_installed:
            return "it is catching up"
        if not view.running_holders:
            return (
                f"it waits for one of those that hold the last write: {', '.join(sorted(view.head.holders))}"
            )
        return "it may lack the last write" + (f" ({self._last_complaint})" if self._last_complaint else "")
