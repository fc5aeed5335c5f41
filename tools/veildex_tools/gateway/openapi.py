"""What FastAPI cannot see of the API, since the routes read their own token and body."""

from typing import Any

from veildex_tools.gateway import bodies, shapes

_FILE = {"schema": {"type": "string", "format": "binary"}}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/webp", "image/heic", "application/octet-stream")
_GALLERY = {"name": "gallery", "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}


def _takes(shape: type[shapes.RequestBody], *file_types: str) -> dict[str, Any]:
    content = {bodies.JSON: {"schema": {"$ref": f"#/components/schemas/{shape.__name__}"}}}
    return {"requestBody": {"required": True, "content": content | dict.fromkeys(file_types, _FILE)}}


TAKES_FACE = _takes(shapes.Face, *_IMAGE_TYPES)
TAKES_DETAILS = _takes(shapes.Details)
_MEANINGS = {
    400: "The URL is not UTF-8, or the body was cut short.",
    401: "The token is missing, wrong or revoked.",
    403: "The token may not do this.",
    404: "There is no such gallery or subject.",
    408: "The body came too slowly.",
    409: "The gallery has another model or key, or no threshold; or the change would do harm.",
    413: "The body or the photograph is past a limit.",
    415: "The body is of another type.",
    422: "A parameter, the embedding or the photograph cannot be used.",
    429: "The token has sent more probes than it may.",
    500: "The gateway failed.",
    502: "The server failed.",
    503: "The gateway is busy, or the server is busy or away. A write may still have been committed.",
    504: "The server did not answer in time. A write may still have been committed.",
    507: "The server's disk is full.",
}
PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": shapes.Problem, "description": meaning} for status, meaning in _MEANINGS.items()
}


def complete(document: dict[str, Any]) -> None:
    """Add to FastAPI's own document, which it keeps and serves."""
    components = document["components"]
    components["schemas"] |= {
        each.__name__: each.model_json_schema() for each in (shapes.Face, shapes.Details)
    }
    components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["security"] = [{"token": []}]
            for parameter in operation["parameters"]:  # A URL has no null, and generators stumble on it.
                parameter["schema"] |= parameter["schema"].pop("anyOf", [{}])[0]
            operation["parameters"].insert(0, _GALLERY)
