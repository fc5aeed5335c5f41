"""The API's parameters and JSON. A response has the fields that are named here, and no others."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator

from veildex import limits, moments


def _expiry(text: object) -> moments.Expiry:
    """Pydantic's own would take 20300131 for seconds since 1970."""
    if text == moments.NEVER:
        return moments.NEVER
    with suppress(TypeError, ValueError):
        if (moment := datetime.fromisoformat(text)).tzinfo:  # type: ignore[arg-type]
            return moment
    raise ValueError("expected a time with its zone, such as 2030-01-31T18:00:00Z, or `never`")


SubjectId = Annotated[
    str, Field(min_length=1, max_length=limits.SUBJECT_BYTES_MAX, description="The subject's id: any text.")
]
Groups = Annotated[list[str], Field(max_length=limits.SUBJECT_GROUPS_MAX)]
Threshold = Annotated[
    int | None,
    Field(ge=0, le=limits.TEMPLATE_BITS_MAX, description="The largest distance, in place of the gallery's."),
]
Distance = Annotated[int | None, Field(description="Null if the token's role does not get distances.")]
EnrolmentId = Annotated[int, Field(json_schema_extra={"format": "int64"})]
Base64 = Annotated[bytes, WithJsonSchema({"type": "string", "format": "byte"})]
Expiry = Annotated[moments.Expiry, PlainValidator(_expiry), WithJsonSchema({"type": "string"})]
_EXPIRES = "When the subject stops matching and is erased, such as 2030-01-31T18:00:00Z; or `never`."
_FACES = "Which face of a photograph. With `one`, several are an error."


# Query parameters


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt `group` must not open a door to everyone.


class OneFace(Parameters):
    faces: Literal["one", "largest"] = Field("one", description=_FACES)


class _Searching(Parameters):
    k: int = Field(10, ge=1, le=limits.K_MAX, description="The most candidates.")
    recall: float | None = Field(
        None, gt=0, le=1, description="The chance of finding a mate at the threshold. Else it is exact."
    )
    group: Groups = Field([], description="Search only the subjects who are in one of these.")


class IdentifyParameters(_Searching):
    faces: Literal["one", "largest", "all"] = Field("one", description=_FACES)
    threshold: Threshold = None


class SearchParameters(_Searching, OneFace):
    pass


class SubjectParameters(Parameters):
    subject: SubjectId


class VerifyParameters(SubjectParameters, OneFace):
    group: Groups = Field([], description="A subject who is in none of these counts as unknown.")
    threshold: Threshold = None


class AdmissionParameters(SubjectParameters, OneFace):
    group: Groups = Field([], description="The subject's groups, in place of any that they have.")
    attribute: list[Annotated[str, Field(pattern="=")]] = Field(
        [], description="Each is NAME=VALUE. They replace any that the subject has."
    )
    expires_at: Expiry | None = Field(None, description=_EXPIRES)
    force: bool = Field(False, description="Go on even if the gallery shows that it does harm.")

    @property
    def attributes(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in self.attribute)


class EnrolParameters(AdmissionParameters):
    replace: bool = Field(False, description="Delete the subject's other enrolments.")


class ListParameters(Parameters):
    after: str = Field("", max_length=limits.SUBJECT_BYTES_MAX, description="The last id of the page before.")
    limit: int = Field(1000, ge=1, le=limits.PAGE_SUBJECTS_MAX)
    group: Groups = Field([], description="Only the subjects who are in one of these.")


# Bodies


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, val_json_bytes="base64")


class Face(RequestBody):
    """Either an embedding or a photograph."""

    embedding: list[float] | None = Field(None, min_length=2, max_length=limits.DIMENSION_MAX)
    model: str | None = Field(
        None,
        max_length=limits.NAME_BYTES_MAX,
        description="The model that made the embedding. If given, it must be the gallery's.",
    )
    photograph: Base64 | None = Field(None, description="The image file, in base64.")

    @model_validator(mode="after")
    def _is_one_of_the_two(self) -> Self:
        if (self.embedding is None) == (self.photograph is None):
            raise ValueError("expected either `embedding` or `photograph`")
        if self.model is not None and self.embedding is None:
            raise ValueError("`model` is for an embedding; a photograph gets the gallery's")
        return self


class Details(RequestBody):
    """What is given replaces the subject's own, and what is left out or null stays."""

    groups: Groups | None = None
    attributes: dict[str, str] | None = None
    expires_at: Expiry | None = Field(None, description=_EXPIRES)


# Responses


class Answer(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Problem(Answer):
    error: str = Field(description="Its kind, such as GalleryNotFoundError.")
    message: str
    cause: str | None = Field(
        default=None,
        description="Of a PhotographError: no_face, several_faces, small_face, unreadable or too_large.",
    )


class Candidate(Answer):
    subject: str
    enrolment: EnrolmentId
    distance: Distance
    attributes: dict[str, str]


class SearchResult(Answer):
    candidates: list[Candidate] = Field(description="The nearest first.")


class Decision(Answer):
    match: Candidate | None = Field(
        description="The nearest subject within the threshold; null for a stranger."
    )
    ambiguous: bool = Field(description="Several subjects are within the threshold.")
    truncated: bool = Field(description="More than k are.")
    candidates: list[Candidate] = Field(description="Those who are, the nearest first.")


class FaceDecision(Decision):
    box: list[int] = Field(description="Left, top, width and height, in pixels of the upright photograph.")


class Identification(Decision):
    faces: list[FaceDecision] = Field(
        [], description="With faces=all, each face, the largest first. The other fields are the largest's."
    )


class Verification(Answer):
    match: Candidate | None = Field(description="Null unless the face is the subject's.")
    distance: Distance
    suspended: bool


class Enrolled(Answer):
    subject: str
    enrolments: list[EnrolmentId]


class NotNew(Problem):
    candidates: list[Candidate] = Field([], description="Those whom the face matches.")
    subject_exists: bool = Field(False, description="The id is taken.")


class Subject(Answer):
    id: str
    enrolments: list[EnrolmentId]
    groups: list[str]
    attributes: dict[str, str]
    suspended: bool
    expires_at: datetime | None
    aliases: list[str] = Field(description="The ids that were merged into this one.")


class SubjectPage(Answer):
    subjects: list[str] = Field(description="In the order of their UTF-8 bytes. The last page is not full.")
