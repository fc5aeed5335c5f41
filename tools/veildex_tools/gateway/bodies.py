"""Read a request's body only as far as a limit allows, and parse its JSON."""

import asyncio
import codecs
from typing import TypeVar

from fastapi import HTTPException, Request
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from veildex import limits
from veildex_tools.gateway import problems
from veildex_tools.gateway.shapes import RequestBody

JSON = "application/json"
SMALL_BYTES_MAX = 128 << 10  # So much JSON is quick to parse, and holds an embedding of 4,096 dimensions.
BYTES_MAX = 32 << 20
_JSON_VALUES_MAX = limits.DIMENSION_MAX + 16

B = TypeVar("B", bound=RequestBody)


class Body:
    def __init__(self, request: Request, timeout_s: float) -> None:
        self.media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        self.data = bytearray()  # as far as it has been read
        self._declared_bytes = int(request.headers.get("content-length", 0))
        self._chunks, self._timeout_s = request.stream(), timeout_s

    async def ends_within(self, bytes_max: int) -> bool:
        """Read on to the end, unless that is past `bytes_max`."""
        if self._declared_bytes > bytes_max:
            return False
        try:
            async with asyncio.timeout(self._timeout_s):
                async for chunk in self._chunks:
                    self.data += chunk
                    if len(self.data) > bytes_max:
                        return False
        except TimeoutError:
            raise HTTPException(408, f"the body did not arrive within {self._timeout_s:g} seconds") from None
        except ClientDisconnect:
            raise HTTPException(400, "the body was cut short") from None
        return True

    async def read(self, bytes_max: int) -> None:
        if not await self.ends_within(bytes_max):
            raise HTTPException(413, f"expected a body of at most {bytes_max:,} bytes")

    def parse(self, shape: type[B]) -> B:
        if self.media_type != JSON:
            raise HTTPException(415, f"expected the Content-Type {JSON}")
        # Parsed, a value takes many times its bytes.
        if sum(map(self.data.count, (b",", b"[", b"{"))) > _JSON_VALUES_MAX:
            raise HTTPException(413, f"expected JSON with at most {limits.DIMENSION_MAX:,} values")
        try:
            return shape.model_validate_json(self.data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise problems.invalid(error.errors(include_input=False, include_url=False)) from None
