"""The command that runs a server, and its settings: from flags, else the environment, else a file."""

import gc
import math
import os
from pathlib import Path
from typing import Any

import click

from veildex import limits
from veildex_tools.cli.options import EXISTING_FILE

_PREFIX = "VEILDEX_SERVE"
_FOLDER = click.Path(file_okay=False, path_type=Path)
# Each flag's field in `ClusterSettings`.
_CLUSTER_SETTINGS = {
    "etcd": "etcd_urls",
    "etcd_ca": "etcd_ca",
    "etcd_certificate": "etcd_certificate",
    "etcd_key": "etcd_key",
    "cluster": "name",
    "member": "member",
    "cluster_secret": "secret_file",
    "cluster_ca": "ca",
    "advertise": "advertise",
    "stale_reads_s": "stale_reads_s",
}


class _Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        seconds = super().convert(value, param, ctx)
        return seconds if math.isfinite(seconds) else self.fail(f"{value} is not a finite number", param, ctx)


SECONDS = _Seconds(0.1)


def _read_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    import tomllib

    try:
        values = tomllib.loads(path.read_text()) if path else {}
    except ValueError as error:
        raise click.BadParameter(f"{path} is not TOML: {error}") from None
    names = [each.name or "" for each in context.command.params]
    variables = {name for name in os.environ if name.startswith(f"{_PREFIX}_")}
    unknown = variables - {f"{_PREFIX}_{name.upper()}" for name in names}
    known = set(names) - {"config"}
    if unknown := unknown | (values.keys() - known):
        raise click.UsageError(
            f"unknown setting {min(unknown)!r}; the settings are {', '.join(sorted(known))}"
        )
    for name, value in values.items():
        if type(value) not in (str, int, float):
            raise click.BadParameter(f"{name} must be text or a number, received {value!r}")
    context.default_map = {name: str(value) for name, value in values.items()}  # checked as flags are


def _cluster_fields(flags: dict[str, Any]) -> dict[str, Any] | None:
    if not flags["etcd"]:
        if given := [
            name for name, value in flags.items() if value and (name, value) != ("cluster", "veildex")
        ]:
            raise click.UsageError(
                f"--{given[0].replace('_', '-')} is for a cluster's member; give --etcd too"
            )
        return None
    if not flags["member"] or not flags["cluster_secret"]:
        raise click.UsageError("--etcd needs --member NAME and --cluster-secret FILE")
    flags = flags | {"etcd": [url.strip() for url in flags["etcd"].split(",")]}
    return {field: flags[name] for name, field in _CLUSTER_SETTINGS.items()}


@click.command(context_settings={"auto_envvar_prefix": _PREFIX, "show_default": True})
@click.option(
    "--config",
    type=EXISTING_FILE,
    is_eager=True,
    expose_value=False,
    callback=_read_config,
    help="A TOML file of these.",
)
@click.option("--data", type=_FOLDER, envvar="VEILDEX_DATA", required=True, help="The data folder.")
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:7443", help="Beyond loopback it needs TLS.")
@click.option(
    "--metrics-listen", metavar="HOST:PORT", default="127.0.0.1:9464", help="HTTPS beyond loopback."
)
@click.option(
    "--tls-certificate", type=EXISTING_FILE, help="The server's PEM chain. Reloaded when it changes."
)
@click.option("--tls-key", type=EXISTING_FILE, help="Its private key.")
@click.option(
    "--tls-client-ca", type=EXISTING_FILE, help="Require of clients a certificate that this has signed."
)
@click.option("--audit-folder", type=_FOLDER, help="For the audit log, in place of the data folder.")
@click.option(
    "--audit-retention-days", type=click.IntRange(1, 36_500), help="Then remove its lines; never if unset."
)
@click.option(
    "--threads", type=click.IntRange(1, limits.THREADS_MAX), help="Cores for searching; all if unset."
)
@click.option("--search-queue", type=click.IntRange(0, 4096), default=512, help="Searches that may wait.")
@click.option(
    "--streams-max",
    type=click.IntRange(2, 1 << 20),
    default=20_000,
    help="Open search streams; a token gets half.",
)
@click.option("--idle-timeout-s", type=SECONDS, default=300, help="End a stream whose client sends nothing.")
@click.option("--stall-timeout-s", type=SECONDS, default=20, help="End a stream whose client reads nothing.")
@click.option("--erasure-deadline-s", type=SECONDS, default=3600, help="Erase what is deleted within this.")
@click.option("--scrub-interval-s", type=SECONDS, default=21600, help="Verify all checksums this often.")
@click.option("--log-level", type=click.Choice(["info", "warning", "error"]), default="info")
@click.option("--etcd", metavar="URL[,URL]", help="Be a member of the cluster that this etcd keeps.")
@click.option("--member", metavar="NAME", help="This member's name, which no other may have.")
@click.option("--cluster-secret", type=EXISTING_FILE, help="32 bytes or more, the same on every member.")
@click.option("--cluster", metavar="NAME", default="veildex", help="One etcd may keep several.")
@click.option("--advertise", metavar="HOST:PORT", help="Where the other members call it; --listen if unset.")
@click.option(
    "--cluster-ca", type=EXISTING_FILE, help="Signs the members' certificates; a public one if unset."
)
@click.option("--etcd-ca", type=EXISTING_FILE, help="Signs etcd's certificates; a public one if unset.")
@click.option("--etcd-certificate", type=EXISTING_FILE, help="To show to etcd.")
@click.option("--etcd-key", type=EXISTING_FILE, help="Its private key.")
@click.option(
    "--stale-reads-s",
    type=_Seconds(0),
    default=0,
    help="Go on answering for so long when cut off, though someone may have been deleted meanwhile.",
)
def serve(**values: Any) -> None:
    """Serve a data folder over gRPC. The first start writes an administrator's token to DIR/admin.token.

    A setting such as --tls-key may also be VEILDEX_SERVE_TLS_KEY in the environment, or tls_key in the file.

    \b
    Example:
      veildex serve --data ./data
    """
    from veildex_server.settings import ClusterSettings, Settings

    fields = _cluster_fields({name: values.pop(name) for name in _CLUSTER_SETTINGS})
    cluster = ClusterSettings(**fields) if fields else None
    settings = Settings(**values, cluster=cluster)  # Refused before the slow imports.
    gc.disable()  # Importing Numba would set off collection after collection. `app` ends this.
    from veildex_server import app

    if settings.cluster:
        from veildex_server.member_app import MemberApplication

        app.serve(settings, MemberApplication)
    else:
        app.serve(settings)
