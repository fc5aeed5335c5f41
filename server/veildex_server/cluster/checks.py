"""Whether a data folder may be a member of the cluster that etcd describes. None of this writes to it."""

from veildex.errors import AuthenticationError, FolderError, StateError
from veildex_server.cluster.registry import Head, Registry
from veildex_server.engine.replica import Identity, Position, ReplicaEngine
from veildex_server.settings import ClusterSettings

_RECOVERY = (
    "if it is gone for good, run `veildex cluster detach` on the newest folder, and found it again from that"
)


class RemovedError(FolderError):
    """The cluster has no more use for this folder."""


class Checks:
    def __init__(self, settings: ClusterSettings, engine: ReplicaEngine, secret_proof: str) -> None:
        self._settings, self._engine, self._secret_proof = settings, engine, secret_proof
        self._folder, self._cluster = engine.folder, f"the cluster {settings.name!r}"
        self._was_listed = False

    def require_own_folder(self) -> None:
        identity = self._engine.identity
        if self._engine.stamp and identity and identity.member != self._settings.member:
            raise FolderError(
                f"{self._folder} belongs to the member {identity.member!r}, not {self._settings.member!r}"
            )

    def is_listed(self, head: Head) -> bool:
        """Under our name, with this very folder."""
        name = self._settings.member
        return self._engine.identity == Identity(name, head.members.get(name, ""))

    def may_found(self, head: Head | None) -> bool:
        """So it may if there is no cluster, or its only member has since been a single server."""
        if self._engine.stamp:
            return False
        if head is None:
            return True
        is_alone = head.members.keys() - head.joining == {self._settings.member}
        return (
            is_alone and self.is_listed(head) and head.number > 0 and head.secret_proof == self._secret_proof
        )

    def require_joinable(self, head: Head, has_tokens: bool) -> None:
        """Of a folder that no cluster has committed to."""
        name = self._settings.member
        if self._engine.stamp or (self.is_listed(head) and not head.number):
            return
        if self._engine.has_data or has_tokens:
            raise FolderError(
                f"{self._folder} has galleries or tokens of its own, and {self._cluster} exists already; "
                "join it from an empty folder, or found another with --cluster"
            )
        if head.holders == {name}:
            raise FolderError(
                f"{self._folder} is empty, and only the member {name!r} holds the data of {self._cluster}; "
                "give --data its own folder"
            )

    def require_member(self, head: Head | None, position: Position) -> Head:
        """`position` is ours from before the head was read."""
        stamp, name = self._engine.stamp, self._settings.member
        if head is None:
            raise StateError(
                f"etcd has no record of {self._cluster}, to which {self._folder} belongs; "
                f"check --etcd and --cluster. Was etcd wiped? Then, or {_RECOVERY}"
            )
        if head.secret_proof != self._secret_proof:
            raise AuthenticationError(f"{self._settings.secret_file} is not the secret of {self._cluster}")
        if stamp and position.number:
            if stamp.cluster != head.cluster:
                raise FolderError(
                    f"{self._folder} belongs to another cluster than etcd's {self._settings.name!r}; "
                    "check --etcd and --cluster, or join from an empty folder"
                )
            if position.number > head.number:
                raise self._ahead()
        self._was_listed |= self.is_listed(head) or position.number > 0
        if self._was_listed and not self.is_listed(head):
            fate = "has had its folder replaced" if name in head.members else "has been removed"
            raise RemovedError(
                f"the member {name!r} {fate}, and {self._folder} is no part of {self._cluster} any more; "
                "delete it, since it may hold people who have been erased, and join from an empty folder"
            )
        return head

    def require_ancestor(self, head: Head, position: Position, registry: Registry) -> None:
        """An etcd that was put back to an old copy may have gone on from there without us."""
        if position.term not in ("", head.term) and registry.last_of_term(position.term) < position.number:
            raise self._ahead()

    def _ahead(self) -> StateError:
        return StateError(
            f"{self._folder} has commits of {self._cluster} that etcd has forgotten; "
            f"was etcd restored from an old copy? Then, or {_RECOVERY}"
        )
