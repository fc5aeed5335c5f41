"""`python -m cluster.launcher SAFEGUARD ARGUMENT...` is the `veildex` command without that safeguard.

With "nothing" it has them all. Either way its segments are small, so that it is always compacting.
"""

import math
import sys

import pytest

from reliability.harness import shrink
from veildex_server.cluster.commits import Commits
from veildex_server.cluster.registry import Registry
from veildex_server.rpc.routing import Router
from veildex_tools import cli

REMOVALS = {
    "fence": (Registry, "fence", lambda *arguments: []),
    "read_lease": (
        Router,
        "may_read",
        lambda router: router.member.lease.until > -math.inf,
    ),  # It never ends.
    "wait_for_leases": (Commits, "_outwait", lambda *arguments: None),
    "majority": (Commits, "no_majority", lambda *arguments: ""),
}

if __name__ == "__main__":
    patch = pytest.MonkeyPatch().setattr  # It refuses a name that the product no longer has.
    shrink(patch, background=True)
    if (safeguard := sys.argv.pop(1)) != "nothing":
        patch(*REMOVALS[safeguard])
    cli.main()
