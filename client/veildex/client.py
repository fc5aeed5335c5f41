"""The blocking client, over gRPC or in this process. What each method does is in `operations`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Self

from veildex import limits
from veildex.calls import Transport, blocking
from veildex.errors import UnavailableError
from veildex.operations import administering, enrolling, handle, managing, searching, tokens
from veildex.remote import TIMEOUT_S, RemoteTransport, Tls
from veildex.results import Restoration
from veildex.streams import StreamTransport
from veildex.templates import TemplateFormat


class Gallery(handle.GalleryHandle):
    """A handle on one gallery. Any number of threads may share it."""

    _live_formats = blocking(handle.live_formats)

    @property
    def formats(self) -> list[TemplateFormat]:
        """The live formats as they are now: one, or during a renewal the old and then the new."""
        return self._live_formats()

    @contextmanager
    def stream(self) -> Iterator["Gallery"]:
        """This gallery, with `identify` and `search` going down one open stream. For a camera."""
        if not isinstance(self._transport, RemoteTransport):
            yield self  # In this process a stream would save nothing, and keep a snapshot while idle.
            return
        with closing(StreamTransport(self._transport)) as transport:
            yield Gallery(transport, self.name, self._formats)

    info = blocking(handle.info)

    enrol = blocking(enrolling.enrol)
    enrol_batches = blocking(enrolling.enrol_batches)
    enrol_if_new = blocking(enrolling.enrol_if_new)
    enrol_if_new_many = blocking(enrolling.enrol_if_new_many)
    delete = blocking(enrolling.delete)

    identify = blocking(searching.identify)
    identify_many = blocking(searching.identify_many)
    search = blocking(searching.search)
    search_many = blocking(searching.search_many)
    verify = blocking(searching.verify)

    subject = blocking(managing.subject)
    subjects = blocking(managing.subjects)
    update = blocking(managing.update)
    suspend = blocking(managing.suspend)
    resume = blocking(managing.resume)
    merge = blocking(managing.merge)
    move_enrolment = blocking(managing.move_enrolment)
    delete_enrolment = blocking(managing.delete_enrolment)

    configure = blocking(managing.configure)
    calibrate = blocking(managing.calibrate)
    export = blocking(managing.export)
    export_rows = blocking(managing.export_rows)

    begin_renewal = blocking(managing.begin_renewal)
    renew = blocking(enrolling.renew)
    pending_renewal = blocking(managing.pending_renewal)
    finish_renewal = blocking(managing.finish_renewal)
    cancel_renewal = blocking(managing.cancel_renewal)


class Client:
    """From `veildex.connect` or `veildex.open`."""

    _gallery = Gallery

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    create_gallery = blocking(administering.create_gallery)
    gallery = blocking(administering.gallery)
    galleries = blocking(administering.galleries)
    drop_gallery = blocking(administering.drop_gallery)
    purge = blocking(administering.purge)
    compact = blocking(administering.compact)
    check = blocking(administering.check)
    backup = blocking(administering.backup)

    create_token = blocking(tokens.create_token)
    rotate_token = blocking(tokens.rotate_token)
    revoke_token = blocking(tokens.revoke_token)
    tokens = blocking(tokens.tokens)

    def close(self) -> None:
        """Disconnect. An embedded store first erases what has been deleted."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def connect(
    address: str, token: str | None = None, *, timeout_s: float | None = TIMEOUT_S, tls: Tls | None = None
) -> Client:
    """A client of the server at HOST:PORT. `timeout_s` bounds each call but those that move bulk data.

    Beyond loopback it needs `tls`.
    """
    return Client(RemoteTransport(address, token, timeout_s, tls))


def _embedded() -> ModuleType:
    try:
        from veildex_server import embedded
    except ModuleNotFoundError as error:
        raise UnavailableError(f"using a data folder needs {error.name}; install 'veildex[server]'") from None
    return embedded


def open(path: str | os.PathLike[str], threads: int | None = None) -> Client:
    """A client of the data folder at `path`, served in this process. `threads` bounds one search's cores."""
    threads = None if threads is None else limits.within("threads", threads, 1, limits.THREADS_MAX)
    return Client(_embedded().EmbeddedTransport(Path(path).absolute(), threads))


def restore(
    backup: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    audit_folder: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
) -> Restoration:
    """Make a new data folder at `path` from a backup file, whole or not at all.

    A backup undoes all that happened after it. Given the folder of the audit log, or several, this repeats
    the later deletions, suspensions and revocations, and lists what it cannot repeat.
    """
    folders = [audit_folder] if isinstance(audit_folder, str | os.PathLike) else audit_folder
    restoration: Restoration = _embedded().restore(
        Path(backup), Path(path), [*dict.fromkeys(map(Path, folders))]
    )
    return restoration
