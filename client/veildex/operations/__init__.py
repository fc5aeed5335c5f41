"""What a client and a gallery can do, written once for blocking and asyncio use (see `veildex.calls`)."""
