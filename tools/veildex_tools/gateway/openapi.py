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
PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": shapes.Problem, "description": "The request was refused, and changed nothing."},
    "5XX": {"model": shapes.Problem, "description": "It failed. A write may still have been committed."},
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
            operation["parameters"].insert(0, _GALLERY)
