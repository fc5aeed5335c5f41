"""Key files: making them, and using those on the command line to turn rows of a file into templates."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from veildex.errors import FormatMismatchError, InvalidInputError, KeyFileError, TemplateSizeError
from veildex.files import Batch
from veildex.keyring import Capture, KeyRing
from veildex.protection import Key, Protector
from veildex.templates import TemplateFormat, Templates
from veildex_tools import plugins
from veildex_tools.cli.options import EXISTING_FILE, NEW_FILE, bundle
from veildex_tools.cli.output import say
from veildex_tools.cli.reading import located

_SECRET_CHARACTERS_MAX = 4096


@click.group()
def key() -> None:
    """Make and name key files."""


@key.command()
@click.argument("file", type=NEW_FILE)
def new(file: Path) -> None:
    """Write a new key to FILE, which is never overwritten.

    \b
    Example:
      veildex key new staff.key
    """
    made = Key.generate()
    made.save(file)
    say(f"Wrote the key {made.id} to {file}. Keep a copy: without it, its galleries cannot be searched.")


@key.command("id")
@click.argument("file", type=EXISTING_FILE)
def key_id(file: Path) -> None:
    """Print the key's public name, as `info` shows it.

    \b
    Example:
      veildex key id staff.key
    """
    print(Key.load(file).id)


def _read_secret(path: Path) -> Key | str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_SECRET_CHARACTERS_MAX + 1).rstrip("\n")
    except UnicodeDecodeError:
        text = ""
    if not 0 < len(text) < _SECRET_CHARACTERS_MAX or "\n" in text:
        raise KeyFileError(f"expected {path} to be a key file, or one line of UTF-8 text")
    return Key.load(path) if text.startswith("veildex-key-") else text


class Keys:
    """What `--key`, `--secret` and `--plugin` gave."""

    def __init__(
        self,
        key_files: Sequence[Path] = (),
        secret_file: Path | None = None,
        plugin_modules: Sequence[str] = (),
    ) -> None:
        for module in plugin_modules:
            plugins.import_module(module)
        self.keys = [Key.load(path) for path in key_files]
        self.secret = _read_secret(secret_file) if secret_file else None
        self._ring = KeyRing(*self.keys)
        self._secret_holders: set[str] = set()

    def single(self) -> Key | None:
        """The key of a new format."""
        if len(self.keys) > 1:
            raise click.UsageError(f"a new format takes one --key, received {len(self.keys)}")
        return self.keys[0] if self.keys else None

    def protector(self, formats: Sequence[TemplateFormat]) -> Protector:
        """For the newest of `formats` whose key was given."""
        ours = [format for format in formats if format.scheme != "external"]
        if not ours:
            raise FormatMismatchError(
                "the gallery holds templates made elsewhere, and knows no embeddings or cosines; "
                "give such templates with --templates, and a threshold with --threshold"
            )
        for format in reversed(ours):
            if protector := self._ring.protector(format):
                return protector
        wanted, given = " or ".join(each.key_id for each in ours), ", ".join(each.id for each in self.keys)
        received = f"received the wrong key ({given})" if given else "received none"
        raise FormatMismatchError(f"expected the gallery's key {wanted} as --key FILE, {received}")

    def probe(
        self, batch: Batch, formats: Sequence[TemplateFormat], *, hinted: bool = False
    ) -> Templates | Capture:
        """Templates as they are; embeddings as a capture, which follows the gallery through a renewal."""
        if batch.format:
            return Templates(batch.values, batch.format, batch.hints)
        if batch.bits:
            return _external(batch, formats[-1])
        if self.protector(formats).format.per_subject != bool(self.secret):
            raise InvalidInputError(
                "--secret would be ignored, as the gallery was not made with --per-subject"
                if self.secret
                else "the gallery has a secret for each subject; give this subject's with --secret FILE"
            )
        return (self._ring.probe if hinted else self._ring.protect)(batch.values, secret=self.secret)

    def templates(
        self, batch: Batch, formats: Sequence[TemplateFormat], *, hinted: bool = False
    ) -> list[Templates]:
        """In each of `formats` whose key was given."""
        if self.secret:
            self._secret_holders.update(batch.subjects or ())
            if len(self._secret_holders) > 1:
                raise InvalidInputError("--secret is one subject's, but the files have several subjects")
        probe = self.probe(batch, formats, hinted=hinted)
        with located(batch):
            return [probe] if isinstance(probe, Templates) else probe.templates(formats)


def _external(batch: Batch, format: TemplateFormat) -> Templates:
    if format.scheme != "external":
        raise FormatMismatchError(
            f"the gallery's scheme is {format.scheme}, and bare templates do not show their key; "
            "give embeddings, or a file from `veildex protect`"
        )
    if batch.bits not in (format.bits, 8 * format.row_bytes):
        raise TemplateSizeError(f"{batch.where(0)}: expected {format.bits} bits, received {batch.bits}")
    return Templates(batch.values, format)


def joined(parts: Iterable[Sequence[Templates]]) -> list[Templates]:
    """Join what `Keys.templates` gave for each batch."""
    return [Templates.concatenate(column) for column in zip(*parts, strict=True)]


_key_option = click.option(
    "--key", "key_files", type=EXISTING_FILE, multiple=True, help="A key file. During a renewal, give both."
)
_secret_option = click.option(
    "--secret",
    "secret_file",
    type=EXISTING_FILE,
    help="The subject's own secret, for a --per-subject gallery: a key file, or a line of text.",
)
_plugin_option = click.option(
    "--plugin",
    "plugin_modules",
    metavar="MODULE",
    multiple=True,
    envvar="VEILDEX_PLUGIN",
    help="The Python module of a gallery's plug-in scheme.",
)
with_keys = bundle("keys", Keys, _key_option, _plugin_option)
with_keys_and_secret = bundle("keys", Keys, _key_option, _secret_option, _plugin_option)
