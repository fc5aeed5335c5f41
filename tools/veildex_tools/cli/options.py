"""Hand several options to a command as one value."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from veildex.errors import InvalidInputError
from veildex.files import parse_moment
from veildex.moments import NEVER, Expiry

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


class _Expiry(click.ParamType[Expiry]):
    name = "when"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Expiry:
        try:
            return NEVER if value.strip().lower() == NEVER else parse_moment(value)
        except InvalidInputError as error:
            self.fail(f"{error}; or {NEVER}", param, ctx)


def expires_option(help: str) -> Decorator:
    return click.option("--expires", "expires_at", type=_Expiry(), help=help)


gallery_argument = click.argument("name", metavar="GALLERY")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
force_option = click.option(
    "--force", is_flag=True, help="Go on even if the gallery shows that it does harm."
)
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")


def bundle(argument: str, build: Callable[..., object], *options: Decorator) -> Decorator:
    """A decorator that adds `options`, and passes `build(**their values)` to the command as `argument`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def bundled(*arguments: Any, **values: Any) -> None:
            own = {parameter.name: values.pop(parameter.name) for parameter in added}
            command(*arguments, **values, **{argument: build(**own)})

        parameters = vars(bundled).setdefault("__click_params__", [])
        for option in reversed(options):
            option(bundled)
        added = parameters[-len(options) :]
        return bundled

    return decorate


def pairs(flag: str, given: tuple[str, ...]) -> dict[str, str]:
    """The values of an option that is repeated as NAME=VALUE."""
    if not all("=" in each for each in given):
        raise click.UsageError(f"{flag} takes NAME=VALUE")
    return dict(each.split("=", 1) for each in given)
