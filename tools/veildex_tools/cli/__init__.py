"""The `veildex` command. A command imports what is heavy only when it runs, so that help is quick."""

from collections.abc import Iterator, Mapping
from importlib import import_module

import click

from veildex_tools.cli import exits

_COMMANDS = {
    "adjudicate": ("adjudicate",),
    "bench": ("bench",),
    "calibration": ("calibrate",),
    "cluster": ("cluster",),
    "dedupe": ("dedupe",),
    "demo": ("demo",),
    "enrol": ("enrol",),
    "evaluate": ("evaluate",),
    "galleries": ("configure", "create", "drop", "info"),
    "gateway": ("gateway",),
    "keys": ("key",),
    "match": ("identify", "search", "verify"),
    "protect": ("protect",),
    "renew": ("renew",),
    "restore": ("restore",),
    "serve": ("serve",),
    "subjects": ("delete", "subject"),
    "sync": ("sync",),
    "token": ("token",),
    "upkeep": ("backup", "check", "compact", "export", "purge"),
}
_MODULES = {name: module for module, names in _COMMANDS.items() for name in names}


class _OnDemand(Mapping[str, click.Command]):
    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


@click.group(
    cls=exits.Program, commands=_OnDemand(), context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(package_name="veildex", message="%(package)s %(version)s")
def veildex() -> None:
    """Keep a gallery of protected biometric templates, and say who a probe is.

    \b
    Example:
      veildex key new staff.key
      veildex enrol staff faces.csv --key staff.key --create --cosine-similarity 0.55 --data ./data
      veildex identify staff probes.csv --key staff.key --data ./data

    \b
    Completion, in bash (zsh has zsh_source):
      eval "$(_VEILDEX_COMPLETE=bash_source veildex)"
    """


def main() -> None:
    exits.run(veildex)
