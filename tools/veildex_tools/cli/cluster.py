"""The commands that manage a cluster."""

from datetime import UTC, datetime
from pathlib import Path

import click
import numpy as np

from veildex import Client, Key, Protector
from veildex_tools.cli.connection import with_client
from veildex_tools.cli.local_cluster import LocalCluster
from veildex_tools.cli.options import yes_option
from veildex_tools.cli.output import Printer, confirm, say, with_printer
from veildex_tools.cli.steady_writer import SteadyWriter

_DEMO_SUBJECTS = 20_000
_DEMO_WRITES = 200  # before the kill, and after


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
    from veildex_server.engine import replica

    def ask(made_at: float) -> None:
        last = f"{datetime.fromtimestamp(made_at, UTC):%FT%T.%fZ}"
        confirm(f"The last write in {data} was made at {last}. Detach it from its cluster for good?", yes)

    replica.detach(data, ask)
    say(f"{data} is a single server's folder now, and can found a new cluster.")


@cluster.command()
@with_printer
def demo(printer: Printer) -> None:
    """Start etcd and three members, kill the leader under load, and show what was lost.

    All runs in a temporary folder, and nothing is kept. It needs `etcd` on PATH.

    \b
    Example:
      veildex cluster demo
    """
    protector = Protector(Key.generate(), dimension=128)
    templates = protector.protect(np.random.default_rng(0).standard_normal((_DEMO_SUBJECTS, 128)))
    subjects = [f"s{number}" for number in range(_DEMO_SUBJECTS)]
    with LocalCluster() as local:
        for name in ("first", "second", "third"):
            say(f"Started the member {name!r} at {local.start(name).address}.")
        gallery = local.connect().create_gallery("demo", protector.format)
        gallery.enrol(subjects, templates)
        leader, *survivors = local.roles()
        say(f"Enrolled {len(subjects):,} subjects. Enrolling more, and killing the leader {leader!r}.")
        with SteadyWriter(gallery, templates, "late") as writer:
            writer.wait_for(_DEMO_WRITES)
            local.members[leader].process.kill()
            writer.wait_for(_DEMO_WRITES)
        acknowledged = {*subjects, *writer.acknowledged}
        kept = [set(local.connect(name).gallery("demo").subjects()) for name in survivors]
    printer.record(
        {
            "acknowledged": len(acknowledged),
            "lost": len(acknowledged - set.intersection(*kept)),
            "writes_paused_s": writer.longest_pause_s(),
        }
    )
