"""Every error that veildex raises. Class and text are the same embedded and remote.

`status` names the gRPC status code that carries the error. A message may quote a subject id, so it
goes to the caller and never to a log.
"""

from typing import ClassVar, Literal


class VeildexError(Exception):
    """The base of them all."""

    status: ClassVar[str] = "INTERNAL"


class InvalidInputError(VeildexError, ValueError):
    """An argument is wrong in itself."""

    status = "INVALID_ARGUMENT"


class EmbeddingError(InvalidInputError):
    """An embedding has the wrong dimension, or is NaN, infinite, zero or constant."""

    row: int | None = None  # if one row is at fault; a file reader names its line instead


class DifferentPeopleError(EmbeddingError):
    """Frames that were to be pooled are plainly not all of one person."""


class TemplateSizeError(InvalidInputError):
    """Templates do not have the width of their format."""


class LimitError(InvalidInputError):
    """The input is past a stated limit."""


class KeyFileError(InvalidInputError):
    """A key file cannot be read, or would be overwritten."""


class InputFileError(InvalidInputError):
    """A file of embeddings, templates or labels cannot be read, or is ambiguous."""


class PhotographError(InvalidInputError):
    """A photograph gives no embedding. `unreadable` is a missing or damaged file, or one that is no image."""

    def __init__(
        self,
        message: str,
        cause: Literal["no_face", "several_faces", "small_face", "unreadable", "too_large"] = "unreadable",
    ) -> None:
        super().__init__(message)
        self.cause = cause


class NotFoundError(VeildexError, LookupError):
    """Something named does not exist."""

    status = "NOT_FOUND"


class GalleryNotFoundError(NotFoundError):
    """No gallery has that name."""


class SubjectNotFoundError(NotFoundError):
    """The gallery has no such subject."""


class EnrolmentNotFoundError(NotFoundError):
    """The gallery has no such enrolment."""


class AlreadyExistsError(VeildexError):
    """The name is taken."""

    status = "ALREADY_EXISTS"


class StateError(VeildexError):
    """The call is well formed, but not possible as things stand."""

    status = "FAILED_PRECONDITION"


class FormatMismatchError(StateError):
    """The templates' key, model, scheme or parameters are not the gallery's."""


class FaceModelError(StateError):
    """A face model cannot be found, downloaded or run."""


class NoThresholdError(StateError):
    """A decision was asked for with no threshold on the call or the gallery."""


class RenewalError(StateError):
    """The call needs a renewal that is not running, or must wait for one that is."""


class CalibrationError(StateError):
    """The sample cannot support the false-positive rate that was asked for."""


class UnsafeChangeError(StateError):
    """The gallery shows that the change would swap people, lock them out or let strangers in."""


class FolderError(StateError):
    """The data folder is in use, from a newer release, or not a data folder."""


class StorageError(VeildexError):
    """The disk refused a write, which changed nothing."""


class DiskFullError(StorageError):
    """There is no room for the write. Searching and deleting still work."""

    status = "RESOURCE_EXHAUSTED"


class DamageError(StorageError):
    """Stored data fails its checksum or is missing."""

    status = "DATA_LOSS"


class AuthenticationError(VeildexError):
    """The token is missing, wrong or revoked."""

    status = "UNAUTHENTICATED"


class PermissionDeniedError(VeildexError):
    """The token's role or galleries do not allow the call."""

    status = "PERMISSION_DENIED"


class OverloadedError(VeildexError):
    """The server has too much to do. Nothing was changed; try again later."""

    status = "RESOURCE_EXHAUSTED"


class RateLimitError(OverloadedError):
    """The token has sent more probes than it may."""


class UnavailableError(VeildexError):
    """The server cannot be reached, or the client is closed."""

    status = "UNAVAILABLE"


class DeadlineError(VeildexError):
    """The call ran out of time. A write may still have been committed."""

    status = "DEADLINE_EXCEEDED"
