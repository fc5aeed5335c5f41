"""The command that runs a server."""

import logging
from pathlib import Path

import click


@click.command()
@click.option(
    "--data", type=click.Path(file_okay=False, path_type=Path), envvar="VEILDEX_DATA", required=True
)
@click.option("--listen", default="127.0.0.1:7443", show_default=True)
@click.option("--metrics-listen", default="127.0.0.1:9464", show_default=True)
@click.option("--threads", type=click.IntRange(1))
@click.option("--erasure-deadline-s", type=click.FloatRange(0.1), default=3600, show_default=True)
def serve(
    data: Path, listen: str, metrics_listen: str, threads: int | None, erasure_deadline_s: float
) -> None:
    """Serve a data folder over gRPC."""
    from veildex_server import app

    logging.basicConfig(level=logging.INFO)
    app.serve(data, listen, metrics_listen, threads, erasure_deadline_s)
