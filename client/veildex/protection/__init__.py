"""Turn embeddings into protected templates, on the client. docs/protection.md specifies every step."""

from veildex.protection.fusion import fuse
from veildex.protection.key import Key
from veildex.protection.protector import SCHEMES, Protector
from veildex.protection.scheme import Scheme

__all__ = ["SCHEMES", "Key", "Protector", "Scheme", "fuse"]
