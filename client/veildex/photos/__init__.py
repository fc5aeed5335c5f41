"""From photographs to embeddings, on the caller's machine. Its modules need the extra `photos`."""
