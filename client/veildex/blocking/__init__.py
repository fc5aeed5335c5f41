"""The blocking client, generated from `veildex.aio`."""
