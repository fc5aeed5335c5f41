import os

import pytest

from veildex.errors import InvalidInputError, KeyFileError
from veildex.protection import Key

KEY = Key(bytes(range(32)))
LINE = f"veildex-key-1:{bytes(range(32)).hex()}:{KEY.id}"


def test_a_saved_key_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "key"
    KEY.save(path)
    with pytest.raises(KeyFileError, match="never overwritten"):
        Key.generate().save(path)
    assert path.read_text() == LINE + "\n"
    assert path.stat().st_mode & 0o777 == 0o600
    assert os.listdir(tmp_path) == ["key"]


def test_a_failed_save_leaves_nothing(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(KeyFileError, match="No space"):
        KEY.save(tmp_path / "key")
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("text", [LINE, LINE + "\r\n", "\ufeff" + LINE + "\n\n"])
def test_an_editor_cannot_spoil_a_key(tmp_path, text):
    (tmp_path / "key").write_bytes(text.encode())
    assert Key.load(tmp_path / "key") == KEY


def test_every_cut_and_typo_is_refused_without_quoting_the_key(tmp_path):
    for at in range(len(LINE)):
        for text in (LINE[:at], LINE[:at] + ("7" if LINE[at] != "7" else "8") + LINE[at + 1 :]):
            (tmp_path / "key").write_text(text)
            with pytest.raises(KeyFileError) as refusal:
                Key.load(tmp_path / "key")
            assert "0a0b0c" not in str(refusal.value)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    for path in (tmp_path / "binary", tmp_path / "missing", tmp_path):
        with pytest.raises(KeyFileError):
            Key.load(path)


def test_keys_differ_and_stay_hidden():
    keys = [
        KEY,
        KEY.derive("a"),
        KEY.derive("b"),
        KEY.derive("a").derive("b"),
        Key.generate(),
        Key.generate(),
    ]
    assert len({key.id for key in keys}) == len(keys)
    assert {repr(key) for key in keys} == {"<Key: hidden>"}
    with pytest.raises(InvalidInputError, match="32 bytes"):
        Key(b"password")
