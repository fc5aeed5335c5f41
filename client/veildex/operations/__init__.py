"""Turn a caller's arguments into requests. Nothing here makes a call: `aio.gallery` does."""
