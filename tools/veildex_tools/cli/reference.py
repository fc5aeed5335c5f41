"""Print docs/commands.md from the commands' own definitions. `make docs` runs it."""

import inspect
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

import click

from veildex_tools.cli import exits, veildex

_SHARED_BY_MIN = 4  # An option of so many commands is described once.
_INTRODUCTION = """\
# Commands

<!-- Generated from the commands' definitions by `make docs`. -->

From a file of embeddings to a first identification:

```sh
veildex key new staff.key
veildex enrol staff faces.csv --key staff.key --create --cosine-similarity 0.55 --data ./data
veildex identify staff probes.csv --key staff.key --data ./data
```

## Where the galleries are

A command takes `--data DIR`, to open a data folder itself, or `--server HOST:PORT`. `VEILDEX_DATA` and
`VEILDEX_SERVER` stand in for them, and a flag beats either variable. A server's token comes from
`--token-file` or `VEILDEX_TOKEN`. Only `create`, `enrol --create`, `restore`, `serve` and `token create` make
a data folder.

## Output

Results go to standard output. Messages go to standard error, as do progress bars if it is a terminal.

| Form | Subject ids and other text |
|---|---|
| A table, by default | Characters that a terminal would obey or hide are spelled out, as `\\x1b`. |
| `--json` | Exact. Each line is an object, with more fields than the table has. |
| `--csv` | As in a table, and quoted. An apostrophe goes before a leading `=`, `+`, `-`, `@` or `'`, \
so that a spreadsheet runs no formula. `007` is written `"007"`: import it as text to keep the zeros. |

A command that deletes asks first. With no terminal to ask at, it needs `--yes`.

## Shell completion

```sh
eval "$(_VEILDEX_COMPLETE=bash_source veildex)"   # in ~/.bashrc
eval "$(_VEILDEX_COMPLETE=zsh_source veildex)"    # in ~/.zshrc
_VEILDEX_COMPLETE=fish_source veildex | source    # in ~/.config/fish/config.fish
```
"""


def commands(context: click.Context) -> Iterator[click.Context]:
    """Every command that can be run, by name."""
    if not isinstance(group := context.command, click.Group):
        yield context
        return
    for name, command in sorted(group.commands.items()):
        if not command.hidden:
            yield from commands(click.Context(command, context, name, **command.context_settings))


def _table(header: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    lines = [header, ("---", "---"), *((f"`{name}`", meaning) for name, meaning in rows)]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _options(context: click.Context) -> list[tuple[str, str]]:
    options = (each for each in context.command.params if isinstance(each, click.Option))
    return [record for option in options if (record := option.get_help_record(context))]


def _description(command: click.Command) -> Iterator[str]:
    texts = [inspect.cleandoc(text) for text in (command.help, command.epilog) if text]
    for paragraph in "\n\n".join(texts).split("\n\n"):
        if paragraph.startswith("\b"):
            lines = [line for line in paragraph.splitlines()[1:] if not line.startswith("Example")]
            paragraph = "```sh\n" + textwrap.dedent("\n".join(lines)) + "\n```"
        yield paragraph + "\n"


def page() -> str:
    contexts = list(commands(click.Context(veildex, info_name="veildex")))
    uses = Counter(option for context in contexts for option in _options(context))
    shared = [option for option, count in uses.items() if count >= _SHARED_BY_MIN]
    codes = ((str(code.value), meaning) for code, meaning in exits.MEANINGS.items())
    parts = [_INTRODUCTION, "## Exit codes\n", _table(("Code", "Meaning"), codes)]
    parts += ["## Shared options\n", _table(("Option", "Meaning"), shared)]
    for context in contexts:
        usage = " ".join([context.command_path, *context.command.collect_usage_pieces(context)])
        parts += [f"## {context.command_path}\n", f"`{usage}`\n", *_description(context.command)]
        options = _options(context)
        if own := [option for option in options if option not in shared]:
            parts.append(_table(("Option", "Meaning"), own))
        if flags := [f"`{option[0].split()[0].rstrip(',')}`" for option in options if option in shared]:
            parts.append(f"[Shared options](#shared-options): {', '.join(flags)}.\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
