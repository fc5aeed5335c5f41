"""The commands that manage a cluster."""

from datetime import UTC, datetime
from pathlib import Path

import click

from veildex import Client
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.options import yes_option
from veildex_tools.cli.output import Printer, confirm, say, with_printer


@click.group()
def cluster() -> None:
    """Manage a replicated cluster, through any member.

    This needs an admin token for all galleries.

    \b
    Example:
      veildex cluster status --server 127.0.0.1:7443 --token-file data/admin.token
    """


@cluster.command()
@with_printer
@with_client
def status(client: Client, printer: Printer) -> None:
    """Describe the members. One is `away` if it is not running, or lacks the last write.

    \b
    Example:
      veildex cluster status --json --server 127.0.0.1:7443 --token-file data/admin.token
    """
    rows = [
        vars(each)
        | {"member": each.name, "unerased_since": each.unerased_since and f"{each.unerased_since:%FT%TZ}"}
        for each in client.members()
    ]
    printer.rows(["member", "role", "address", "reason", "unerased_since"], rows)


@cluster.command()
@click.argument("name")
@with_client
def remove(client: Client, name: str) -> None:
    """Take a member out for good. It stops, and its folder is left as it is.

    \b
    Example:
      veildex cluster remove lobby --server 127.0.0.1:7443 --token-file data/admin.token
    """
    client.remove_member(name)
    say(f"Removed the member {name!r}. No erasure reaches its data folder now, so destroy that.")


@cluster.command("step-down")
@with_client
def step_down(client: Client) -> None:
    """Have the leader hand over to another member.

    \b
    Example:
      veildex cluster step-down --server 127.0.0.1:7443 --token-file data/admin.token
    """
    client.step_down()
    say("The leader has handed over.")


@cluster.command()
@click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    required=True,
    help="A stopped member's.",
)
@yes_option
def detach(data: Path, yes: bool) -> None:
    """Make a member's folder a single server's, when its cluster or etcd is gone for good.

    It lacks whatever was written or deleted after the last write that it holds, so take the newest.

    \b
    Example:
      veildex cluster detach --data ./data
    """
    from veildex_server import embedded

    def ask(made_at: float) -> None:
        last = f"{datetime.fromtimestamp(made_at, UTC):%FT%T.%fZ}"
        confirm(f"The last write in {data} was made at {last}. Detach it from its cluster for good?", yes)

    embedded.detach(data, ask)
    say(f"{data} is a single server's folder now, and can found a new cluster.")
