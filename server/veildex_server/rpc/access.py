"""Who may call: whoever has the administrator's token."""

import hmac
import secrets
from pathlib import Path

from veildex.errors import AuthenticationError, FolderError
from veildex.output import private_file

ADMIN_TOKEN_FILE = "admin.token"


class Access:
    def __init__(self, folder: Path) -> None:
        path = folder / ADMIN_TOKEN_FILE
        if not path.exists():
            with private_file(path, text=True) as file:
                file.write(f"vdx_{secrets.token_urlsafe(32)}\n")
        if not (token := path.read_bytes().strip()):
            raise FolderError(f"{path} is empty; remove it, and a new token is made")
        self._expected = b"Bearer " + token

    def authenticate(self, authorization: str) -> None:
        if not hmac.compare_digest(authorization.encode(), self._expected):
            raise AuthenticationError(
                f"the token is missing or wrong; the first is in the server's {ADMIN_TOKEN_FILE}"
            )
