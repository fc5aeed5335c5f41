"""The commands that manage a server's tokens."""

from typing import Any

import click

from veildex import Client
from veildex.moments import Expiry
from veildex_tools.cli.connection import Connect, with_client, with_connect
from veildex_tools.cli.options import expires_option
from veildex_tools.cli.output import Printer, say, with_printer


@click.group()
def token() -> None:
    """Manage the tokens that a server accepts.

    With --server this needs an admin token for all galleries. With --data the server must be stopped.

    \b
    Example:
      veildex token list --server 127.0.0.1:7443 --token-file data/admin.token
    """


@token.command()
@click.argument("name")
@click.option("--role", type=click.Choice(["identify", "search", "enrol", "backup", "admin"]), required=True)
@click.option("--gallery", "galleries", metavar="NAME", multiple=True, help="Only this one. May be repeated.")
@click.option(
    "--group", "groups", metavar="NAME", multiple=True, help="Find only its people. May be repeated."
)
@expires_option("When it stops working, as 2027-04-03T17:30. A bare date means its end.")
@click.option("--probes-per-s", type=click.IntRange(0), help="0 is no limit.  [default: 1000; 0 for admin]")
@with_connect
def create(
    connect: Connect,
    name: str,
    role: str,
    galleries: tuple[str, ...],
    groups: tuple[str, ...],
    expires_at: Expiry | None,
    probes_per_s: int | None,
) -> None:
    """Make a token, and print it. It cannot be shown again.

    \b
    Example:
      veildex token create front-door --role identify --gallery staff --group london --data ./data
    """
    with connect(create=True) as client:
        limited: dict[str, Any] = {"galleries": galleries or None, "groups": groups or None}
        click.echo(
            client.create_token(name, role, probes_per_s=probes_per_s, expires_at=expires_at, **limited)
        )
        for absent in sorted(set(galleries) - set(client.galleries())):
            say(f"There is no gallery {absent!r} yet.")


@token.command("list")
@with_printer
@with_client
def list_tokens(client: Client, printer: Printer) -> None:
    """Describe the tokens. One that names no galleries may use them all.

    \b
    Example:
      veildex token list --data ./data
    """
    printer.rows(
        ["name", "role", "galleries", "probes_per_s", "created", "groups", "expires_at"],
        map(vars, client.tokens()),
    )


@token.command()
@click.argument("name")
@with_client
def rotate(client: Client, name: str) -> None:
    """Give a token a new secret, and print that. For `admin`, DIR/admin.token is rewritten if it is there.

    \b
    Example:
      veildex token rotate admin --data ./data
    """
    click.echo(client.rotate_token(name))


@token.command()
@click.argument("name")
@with_client
def revoke(client: Client, name: str) -> None:
    """Delete a token, and end its open streams.

    \b
    Example:
      veildex token revoke front-door --data ./data
    """
    client.revoke_token(name)
    say(f"Revoked the token {name!r}.")
