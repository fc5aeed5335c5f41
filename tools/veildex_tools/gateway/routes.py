"""The HTTP API. A route admits its caller, reads its body, and makes one call of the asyncio client.

A subject's id is always a query parameter. In a path, clients and proxies would rewrite its slashes and dots.
"""

from importlib.metadata import version
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, Depends, FastAPI, Header, Query, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from veildex import limits, names
from veildex.aio import Gallery
from veildex.errors import AlreadyExistsError, AuthenticationError, InvalidInputError
from veildex.photos.model import Choice
from veildex_tools.gateway import bodies, openapi, problems, shapes
from veildex_tools.gateway.bodies import Body
from veildex_tools.gateway.callers import Caller, Callers
from veildex_tools.gateway.faces import FaceReader, Faces
from veildex_tools.gateway.front import Front

_REPEATABLE = ("group", "attribute")


class Parts(NamedTuple):
    callers: Callers
    faces: FaceReader
    registry: CollectorRegistry
    timeout_s: float


class Admitted(NamedTuple):
    """A request whose token the server knows, and whose body is still unread."""

    caller: Caller
    body: Body
    reader: FaceReader

    @property
    def gallery(self) -> Gallery:
        return self.caller.gallery

    async def faces(self, choice: Choice, *, hinted: bool = False) -> Faces:
        return await self.reader.read(self.caller, self.body, choice, hinted=hinted)


async def _admit(request: Request) -> Admitted:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not token:
        raise AuthenticationError("expected the header `Authorization: Bearer TOKEN`")
    parts: Parts = request.app.state.parts
    caller = await parts.callers.admit(token, names.name(request.path_params["gallery"], "gallery"))
    query = request.query_params
    if any(len(query.getlist(name)) > 1 for name in query if name not in _REPEATABLE):
        raise InvalidInputError(f"only the parameters {' and '.join(_REPEATABLE)} may be repeated")
    return Admitted(caller, Body(request, parts.timeout_s), parts.faces)


Call = Annotated[Admitted, Depends(_admit)]
RequestId = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=limits.NAME_BYTES_MAX,
        description="Random, and new for each write. Sent again within 24 hours, the write changes nothing.",
    ),
]
OfSubject = Annotated[shapes.SubjectParameters, Query()]

_api = APIRouter(prefix="/v1/galleries/{gallery:path}", responses=openapi.PROBLEMS)


@_api.post("/identify", openapi_extra=openapi.TAKES_FACE)
async def identify(call: Call, query: Annotated[shapes.IdentifyParameters, Query()]) -> shapes.Identification:
    """Decide who a face is, or that it is nobody."""
    faces = await call.faces(query.faces, hinted=query.recall is not None)
    options: dict[str, Any] = {
        "k": query.k,
        "threshold": query.threshold,
        "recall": query.recall,
        "groups": query.group or None,
    }
    if query.faces != "all" or not faces.boxes:
        return shapes.Identification.model_validate(await call.gallery.identify(faces, **options))
    results = await call.gallery.identify_many(faces, **options)
    answer = shapes.Identification.model_validate(results[0])
    answer.faces = [
        shapes.FaceDecision(box=list(box), **dict(shapes.Decision.model_validate(result)))
        for box, result in zip(faces.boxes, results, strict=True)
    ]
    return answer


@_api.post("/search", openapi_extra=openapi.TAKES_FACE)
async def search(call: Call, query: Annotated[shapes.SearchParameters, Query()]) -> shapes.SearchResult:
    """List the subjects nearest to a face, with no decision."""
    faces = await call.faces(query.faces, hinted=query.recall is not None)
    result = await call.gallery.search(faces, k=query.k, recall=query.recall, groups=query.group or None)
    return shapes.SearchResult.model_validate(result)


@_api.post("/verify", openapi_extra=openapi.TAKES_FACE)
async def verify(call: Call, query: Annotated[shapes.VerifyParameters, Query()]) -> shapes.Verification:
    """Decide whether a face is the named subject."""
    faces, groups = await call.faces(query.faces), query.group or None
    result = await call.gallery.verify(query.subject, faces, threshold=query.threshold, groups=groups)
    return shapes.Verification.model_validate(result)


def _details(query: shapes.AdmissionParameters) -> dict[str, Any]:
    return {
        "groups": set(query.group) or None,
        "attributes": query.attributes or None,
        "expires_at": query.expires_at,
    }


@_api.post("/enrol", status_code=201, openapi_extra=openapi.TAKES_FACE)
async def enrol(
    call: Call, query: Annotated[shapes.EnrolParameters, Query()], request_id: RequestId = None
) -> shapes.Enrolled:
    """Add a face to a subject, who may be new."""
    enrolments = await call.gallery.enrol(
        query.subject,
        await call.faces(query.faces),
        **_details(query),
        replace=query.replace,
        force=query.force,
        request_id=request_id,
    )
    return shapes.Enrolled(subject=names.normal(query.subject), enrolments=enrolments)


@_api.post(
    "/enrol-if-new",
    status_code=201,
    response_model=shapes.Enrolled,
    responses={409: {"model": shapes.NotNew, "description": "Nobody was enrolled."}},
    openapi_extra=openapi.TAKES_FACE,
)
async def enrol_if_new(
    call: Call, query: Annotated[shapes.AdmissionParameters, Query()], request_id: RequestId = None
) -> shapes.Enrolled | Response:
    """Enrol a subject unless their id is taken or their face matches somebody, atomically."""
    admission = await call.gallery.enrol_if_new(
        query.subject,
        await call.faces(query.faces),
        **_details(query),
        force=query.force,
        request_id=request_id,
    )
    if admission:
        return shapes.Enrolled.model_validate(admission)
    not_new = shapes.NotNew(
        error=AlreadyExistsError.__name__,
        message="the id is taken" if admission.subject_exists else "the face matches an enrolled subject",
        candidates=[shapes.Candidate.model_validate(each) for each in admission.candidates],
        subject_exists=admission.subject_exists,
    )
    return JSONResponse(not_new.model_dump(), 409)


@_api.get("/subjects")
async def list_subjects(call: Call, query: Annotated[shapes.ListParameters, Query()]) -> shapes.SubjectPage:
    """A page of subject ids."""
    page = await call.gallery.subjects(after=query.after, limit=query.limit, groups=query.group or None)
    return shapes.SubjectPage(subjects=page)


@_api.get("/subject")
async def get_subject(call: Call, query: OfSubject) -> shapes.Subject:
    """One subject's enrolment ids and details."""
    return shapes.Subject.model_validate(await call.gallery.subject(query.subject))


@_api.patch("/subject", status_code=204, openapi_extra=openapi.TAKES_DETAILS)
async def update_subject(call: Call, query: OfSubject, request_id: RequestId = None) -> None:
    """Change a subject's details."""
    await call.body.read(bodies.SMALL_BYTES_MAX)
    details = call.body.parse(shapes.Details)
    await call.gallery.update(query.subject, **dict(details), request_id=request_id)


@_api.delete("/subject", status_code=204)
async def delete_subject(call: Call, query: OfSubject, request_id: RequestId = None) -> None:
    """Delete a subject, who stops matching at once."""
    await call.gallery.delete(query.subject, request_id=request_id)


@_api.post("/suspend", status_code=204)
async def suspend(call: Call, query: OfSubject, request_id: RequestId = None) -> None:
    """Stop a subject from matching, but keep their enrolments."""
    await call.gallery.suspend(query.subject, request_id=request_id)


@_api.post("/resume", status_code=204)
async def resume(call: Call, query: OfSubject, request_id: RequestId = None) -> None:
    """End a suspension."""
    await call.gallery.resume(query.subject, request_id=request_id)


def application(parts: Parts) -> FastAPI:
    app = FastAPI(
        title="veildex gateway",
        version=version("veildex"),
        docs_url=None,  # These pages would load scripts from another site.
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers=problems.HANDLERS,
        generate_unique_id_function=lambda route: route.name,
        # Its traces would hold subject ids, and its logs whole bodies.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.parts = parts
    app.include_router(_api)
    app.add_middleware(Front, parts.registry)

    @app.get("/healthz", include_in_schema=False)
    async def health() -> Response:
        return PlainTextResponse("200 OK")

    @app.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(generate_latest(parts.registry), media_type=CONTENT_TYPE_LATEST)

    openapi.complete(app.openapi())
    return app
