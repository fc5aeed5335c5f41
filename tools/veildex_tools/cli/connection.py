"""The options that say where the galleries are."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import veildex
from veildex.remote import CANNOT_REACH
from veildex_tools.cli.options import EXISTING_FILE, bundle

Connect = Callable[..., veildex.Client]


def tls_from(tls: bool, tls_ca: Path | None, tls_certificate: Path | None, tls_key: Path | None) -> Any:
    files = tls_ca, tls_certificate, tls_key
    return veildex.Tls(*files) if tls or any(files) else None


tls_option = click.option(
    "--tls", is_flag=True, envvar="VEILDEX_TLS", help="Use TLS, with the public authorities."
)
tls_ca_option = click.option(
    "--tls-ca", type=EXISTING_FILE, envvar="VEILDEX_TLS_CA", help="Use TLS, with this authority."
)
_with_tls = bundle(
    "tls",
    tls_from,
    tls_option,
    tls_ca_option,
    click.option(
        "--tls-certificate", type=EXISTING_FILE, envvar="VEILDEX_TLS_CERTIFICATE", help="For mutual TLS."
    ),
    click.option("--tls-key", type=EXISTING_FILE, envvar="VEILDEX_TLS_KEY", help="That certificate's key."),
)


def _chosen(data: Path | None, server: str | None) -> tuple[Path | None, str | None]:
    """A flag on the command line beats the other one's environment variable."""
    source = click.get_current_context().get_parameter_source
    if data and server and source("data") != source("server"):
        return (data, None) if source("data") is click.core.ParameterSource.COMMANDLINE else (None, server)
    if bool(data) == bool(server):
        raise click.UsageError("give either --data DIR or --server HOST:PORT")
    return data, server


def _open(data: Path, create: bool) -> veildex.Client:
    if not create and not any((data / name).exists() for name in ("catalog.lmdb", "lock")):
        raise veildex.NotFoundError(
            f"{data} is not a data folder; check --data, or start one with `veildex enrol --create`"
        )
    return veildex.open(data)


def with_connect(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command, as its first argument, a function `connect(create=False)` that opens the client."""

    @click.option(
        "--data",
        type=click.Path(file_okay=False, path_type=Path),
        envvar="VEILDEX_DATA",
        help="A data folder.",
    )
    @click.option(
        "--server",
        metavar="HOST:PORT",
        envvar="VEILDEX_SERVER",
        help="A server, or a cluster's members with commas between.",
    )
    @click.option(
        "--token-file", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="Holds the token."
    )
    @_with_tls
    @functools.wraps(command)
    def connected(
        data: Path | None,
        server: str | None,
        token_file: Path | None,
        tls: veildex.Tls | None,
        **options: Any,
    ) -> None:
        def connect(create: bool = False) -> veildex.Client:
            folder, address = _chosen(data, server)
            token = token_file.read_text(errors="replace") if token_file else os.environ.get("VEILDEX_TOKEN")
            return _open(folder, create) if folder else veildex.connect(address or "", token, tls=tls)

        try:
            command(connect, **options)
        except veildex.UnavailableError as error:
            if not str(error).startswith(CANNOT_REACH):
                raise
            advice = (
                "If it is up, check that --tls-ca signed its certificate, and that this names the host"
                if tls
                else "If it is up and serves TLS, give --tls-ca FILE"
            )
            raise veildex.UnavailableError(f"{error}. {advice}.") from None

    return connected


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an open `veildex.Client` as its first argument."""

    @with_connect
    @functools.wraps(command)
    def opened(connect: Connect, /, **options: Any) -> None:
        with connect() as client:
            command(client, **options)

    return opened
