"""The command that serves plain HTTP beside an application."""

import os
from pathlib import Path

import click

from veildex import limits
from veildex.errors import UnavailableError
from veildex.remote import TIMEOUT_S, is_loopback
from veildex_tools.cli.connection import tls_ca_option, tls_from, tls_option
from veildex_tools.cli.keys import Keys, with_keys
from veildex_tools.cli.options import EXISTING_FILE
from veildex_tools.cli.serve import SECONDS


@click.command(context_settings={"show_default": True})
@with_keys
@click.option(
    "--server",
    metavar="HOST:PORT",
    envvar="VEILDEX_SERVER",
    required=True,
    help="The server, or a cluster's members with commas between.",
)
@tls_option
@tls_ca_option
@click.option("--client-certificate", type=EXISTING_FILE, help="To show to a server that wants mutual TLS.")
@click.option("--client-key", type=EXISTING_FILE, help="Its private key.")
@click.option("--timeout-s", type=SECONDS, default=TIMEOUT_S, help="For the server's answer, or for a body.")
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:8443", help="Beyond loopback it needs TLS.")
@click.option(
    "--tls-certificate", type=EXISTING_FILE, help="The gateway's PEM chain. Reloaded when it changes."
)
@click.option("--tls-key", type=EXISTING_FILE, help="Its private key.")
@click.option(
    "--face-model",
    "face_models",
    metavar="NAME|FOLDER",
    multiple=True,
    help="Use only these for photographs. If unset, the named model that each gallery records.",
)
@click.option(
    "--threads", type=click.IntRange(1, limits.THREADS_MAX), help="Cores for photographs; all if unset."
)
@click.option(
    "--photographs-max",
    type=click.IntRange(2, 4096),
    default=64,
    help="Photographs in hand at once; a token gets half.",
)
def gateway(
    keys: Keys,
    server: str,
    tls: bool,
    tls_ca: Path | None,
    client_certificate: Path | None,
    client_key: Path | None,
    timeout_s: float,
    listen: str,
    tls_certificate: Path | None,
    tls_key: Path | None,
    face_models: tuple[str, ...],
    threads: int | None,
    photographs_max: int,
) -> None:
    """Take photographs and embeddings over HTTP, protect them, and ask a server.

    It holds the key, so run it beside the application and not beside the server. It has no token of its own,
    and passes on each caller's. /openapi.json describes the routes. --tls and --tls-ca are for its connection
    to the server.

    \b
    Example:
      veildex gateway --key staff.key --server faces.example:7443 --tls-ca ca.crt
    """
    if bool(tls_certificate) != bool(tls_key):
        raise click.UsageError("TLS needs both --tls-certificate and --tls-key")
    if not is_loopback(listen) and not tls_certificate:
        raise click.UsageError(
            f"{listen} is not a loopback address, and faces and tokens would travel in clear; "
            "give --tls-certificate and --tls-key"
        )
    if not keys.keys:
        raise click.UsageError("give the galleries' key as --key FILE")
    try:
        from veildex_tools.gateway import process
    except ModuleNotFoundError as error:
        raise UnavailableError(
            f'this command needs {error.name}, which is not installed; run: pip install "veildex[gateway]"'
        ) from None

    process.run(
        process.GatewaySettings(
            keys=keys.keys,
            server=server,
            server_tls=tls_from(tls, tls_ca, client_certificate, client_key),
            timeout_s=timeout_s,
            listen=listen,
            tls_certificate=tls_certificate,
            tls_key=tls_key,
            face_models=face_models,
            threads=threads or os.cpu_count() or 1,
            photographs_max=photographs_max,
        )
    )
