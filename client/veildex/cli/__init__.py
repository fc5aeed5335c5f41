"""The `veildex` command. A command imports what is heavy only when it runs, so that help is quick."""

import sys

import click

from veildex.cli import serve
from veildex.errors import VeildexError


@click.group(commands=[serve.serve])
def veildex() -> None:
    """Keep a gallery of protected biometric templates, and say who a probe is."""


def main() -> None:
    try:
        veildex()
    except VeildexError as error:
        sys.exit(f"Error: {error}")
