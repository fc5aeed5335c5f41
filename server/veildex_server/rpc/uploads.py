"""The writes whose requests are a stream. Each is fed its messages one by one, so none waits for a client."""

from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from veildex import names, wire
from veildex.errors import InvalidInputError
from veildex.v1 import gallery_pb2 as pb
from veildex_server.engine.engine import Engine
from veildex_server.engine.values import CalibrationOptions, Effect, EnrolOptions, Mode, SyncOptions
from veildex_server.rpc import decode, encode
from veildex_server.rpc.caller import Caller

_MESSAGE_ENROLMENTS_MAX = 1 << 18
_MODES = {int(mode): mode for mode in Mode}


class Upload(ABC):
    """Made from the first message. `add` that and each later one, `finish` at the stream's end, and `close`.

    A stream is whole only if its last message has the right `total_rows`.
    """

    def __init__(self, engine: Engine, first: Any, caller: Caller) -> None:
        self._engine, self._caller = engine, caller
        self._gallery = names.normal(first.gallery)
        self._total_rows: int | None = None

    def add(self, message: Any) -> None:
        self._caller.check()
        if self._total_rows is not None:
            raise InvalidInputError(f"total_rows is {self._total_rows:,}, but the stream goes on after it")
        rows = self._stage(message)
        if message.HasField("total_rows"):
            if message.total_rows != rows:
                raise InvalidInputError(
                    f"total_rows is {message.total_rows:,}, but the stream holds {rows:,}"
                )
            self._total_rows = rows

    def require_room(self) -> None:  # noqa: B027
        """Raise now if `begin` would be refused."""

    def _require_whole(self) -> None:
        if self._total_rows is None:
            raise InvalidInputError("the stream ended without total_rows, so nothing was changed")

    def finish(self) -> list[Any]:
        """Make the write, and return the responses, of which there is at least one."""
        self._require_whole()
        with closing(self):  # on this thread, since giving up a large one takes time
            return self._write()

    def begin(self) -> Future[Effect] | None:
        """In place of `finish`, start the write if no thread need wait for it. Then call `responses`."""
        return None

    def responses(self, effect: Effect) -> list[Any]:
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Give up what was staged."""

    @abstractmethod
    def _stage(self, message: Any) -> int:
        """Returns the number of rows so far."""

    @abstractmethod
    def _write(self) -> list[Any]: ...


class EnrolmentUpload(Upload):
    def __init__(self, engine: Engine, first: pb.EnrolRequest, caller: Caller) -> None:
        super().__init__(engine, first, caller)
        if first.mode not in _MODES:
            raise InvalidInputError(f"the mode {first.mode} is unknown")
        mode = _MODES[first.mode]
        from_templates = mode == Mode.RENEW and bool(first.from_enrolments)
        options = EnrolOptions(
            mode, first.keep_groups, first.force or from_templates, first.dry_run, from_templates
        )
        content = f"{first.mode}{'+' if first.keep_groups else ''}{self._gallery}"
        self._request = decode.request(first, caller, content.encode())
        self._staged = engine.stage_rows(self._gallery, options)

    def _stage(self, message: pb.EnrolRequest) -> int:
        if message.HasField("rows"):
            self._staged.add(decode.batch(message.rows, message.old_templates, message.from_enrolments))
        return self._staged.count

    def _write(self) -> list[pb.EnrolResponse]:
        return self.responses(self._engine.enrol(self._staged, self._request))

    def require_room(self) -> None:
        if self._staged.is_joinable:
            self._engine.require_room_for_enrolment()

    def begin(self) -> Future[Effect] | None:
        self._require_whole()
        if not self._staged.is_joinable:
            return None
        return self._engine.begin_small_enrolment(self._staged, self._request)

    def responses(self, effect: Effect) -> list[pb.EnrolResponse]:
        ids, step = self._caller.wrote(effect).answer, _MESSAGE_ENROLMENTS_MAX
        parts = (ids[first : first + step] for first in range(0, len(ids) or 1, step))
        return [pb.EnrolResponse(enrolments=part.tolist()) for part in parts]

    def close(self) -> None:
        self._staged.close()


class SyncUpload(Upload):
    def __init__(self, engine: Engine, first: pb.SyncRequest, caller: Caller) -> None:
        super().__init__(engine, first, caller)
        self._options = SyncOptions(wire.optional(first, "max_removed"), first.force, first.dry_run)
        self._request = decode.request(first, caller, self._gallery.encode())
        self._staged = engine.stage_roster(self._gallery)

    def _stage(self, message: pb.SyncRequest) -> int:
        add = self._staged.add if message.rows.HasField("templates") else self._staged.add_listed
        add(decode.batch(message.rows))
        return self._staged.count

    def _write(self) -> list[pb.SyncResponse]:
        changes, effect = self._engine.sync(self._staged, self._options, self._request)
        self._caller.wrote(effect)
        return [encode.roster_changes(changes)]

    def close(self) -> None:
        self._staged.close()


class DeletionUpload(Upload):
    def __init__(self, engine: Engine, first: pb.DeleteSubjectsRequest, caller: Caller) -> None:
        super().__init__(engine, first, caller)
        self._missing_ok = first.missing_ok
        self._request = decode.request(first, caller, self._gallery.encode())
        self._staged = engine.stage_subjects(self._gallery)

    def _stage(self, message: pb.DeleteSubjectsRequest) -> int:
        self._staged.add(message.subjects[:])
        return self._staged.count

    def _write(self) -> list[pb.DeleteSubjectsResponse]:
        effect = self._engine.delete(self._staged, self._request, missing_ok=self._missing_ok)
        return [pb.DeleteSubjectsResponse(deleted=int(self._caller.wrote(effect).answer[0]))]


class CalibrationUpload(Upload):
    def __init__(self, engine: Engine, first: pb.CalibrateRequest, caller: Caller) -> None:
        super().__init__(engine, first, caller)
        options = CalibrationOptions(first.fpir, first.keep_strangers, first.force, first.dry_run)
        self._request = decode.request(first, caller, f"{first.fpir},{first.keep_strangers}".encode())
        self._staged = engine.stage_calibration(self._gallery, options)

    def _stage(self, message: pb.CalibrateRequest) -> int:
        if message.HasField("strangers"):
            self._staged.add(message.strangers)
        if message.HasField("mates"):
            self._staged.mates.add(decode.batch(message.mates))
        return self._staged.count + self._staged.mates.count

    def _write(self) -> list[pb.CalibrateResponse]:
        report, effect = self._engine.calibrate(self._staged, self._request)
        self._caller.wrote(effect)
        return [encode.calibration(report)]

    def close(self) -> None:
        self._staged.close()
