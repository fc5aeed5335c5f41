"""The options that say where the galleries are."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import veildex


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an open `veildex.Client` as its first argument."""

    @click.option(
        "--data",
        type=click.Path(file_okay=False, path_type=Path),
        envvar="VEILDEX_DATA",
        help="A data folder.",
    )
    @click.option("--server", metavar="HOST:PORT", envvar="VEILDEX_SERVER", help="A server.")
    @click.option(
        "--token-file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Holds the token."
    )
    @functools.wraps(command)
    def connected(data: Path | None, server: str | None, token_file: Path | None, **options: Any) -> None:
        if bool(data) == bool(server):
            raise click.UsageError("give either --data DIR or --server HOST:PORT")
        token = token_file.read_text() if token_file else os.environ.get("VEILDEX_TOKEN")
        with veildex.open(data) if data else veildex.connect(server or "", token) as client:
            command(client, **options)

    return connected
