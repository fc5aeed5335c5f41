"""The requests of a calibration."""

from collections.abc import Iterator, Sequence

from veildex import wire
from veildex.results import Rows
from veildex.templates import Templates
from veildex.v1 import gallery_pb2 as pb


def requests(
    header: pb.CalibrateRequest, strangers_by_format: Sequence[Templates], mates: Rows | None
) -> Iterator[pb.CalibrateRequest]:
    yield header
    total_rows = 0
    for strangers in strangers_by_format:
        total_rows += len(strangers)
        rows_per_message = wire.PAYLOAD_BYTES_MAX // strangers.format.row_bytes
        for first in range(0, len(strangers), rows_per_message):
            part = strangers[first : first + rows_per_message]
            yield pb.CalibrateRequest(strangers=wire.templates_message(part))
    if mates is not None:
        total_rows += len(mates.templates)
        for message in wire.rows_messages(mates):
            yield pb.CalibrateRequest(mates=message)
    yield pb.CalibrateRequest(total_rows=total_rows)
