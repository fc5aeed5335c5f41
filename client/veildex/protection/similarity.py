"""A face model's threshold, in any of the usual units, as a cosine similarity."""

import math
from numbers import Real

from veildex.errors import InvalidInputError


def _real(name: str, value: object, low: float, high: float) -> float:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise InvalidInputError(f"{name} must be a number from {low:g} to {high:g}, received {value!r}")
    return float(value)


def similarity_of(
    cosine_similarity: float | None,
    cosine_distance: float | None,
    euclidean_distance: float | None,
    embedding_length: float | None,
) -> float:
    if sum(each is not None for each in (cosine_similarity, cosine_distance, euclidean_distance)) != 1:
        raise InvalidInputError(
            "expected exactly one of cosine_similarity, cosine_distance and euclidean_distance"
        )
    if cosine_similarity is not None:
        return _real("cosine_similarity", cosine_similarity, -1, 1)
    if cosine_distance is not None:
        return 1 - _real("cosine_distance", cosine_distance, 0, 2)
    if not isinstance(embedding_length, Real) or not 0 < float(embedding_length) < math.inf:
        raise InvalidInputError(
            "a Euclidean distance needs the mean length of the model's embeddings, which is not always 1; "
            "give embedding_length=numpy.linalg.norm(embeddings, axis=1).mean(), or --embedding-length"
        )
    length = float(embedding_length)
    return 1 - (_real("euclidean_distance", euclidean_distance, 0, 2 * length) / length) ** 2 / 2


def require_above_strangers(similarity: float, shared: float) -> None:
    """`shared` is the mean cosine similarity between different people."""
    if similarity <= shared:
        raise InvalidInputError(
            f"the threshold is a cosine similarity of {similarity:.2f}, and strangers have {shared:.2f} on "
            "average, so most would match. Check whether the model's threshold is a cosine similarity, a "
            "cosine distance or a Euclidean distance; face_recognition's tolerance is Euclidean"
        )
