"""Reads and edits the user's files. These names, and the module `edits`, are part of the rule API."""

from advisor.patching.configs import Scalar
from advisor.patching.origins import Expression, Origin, Rewrite
from advisor.patching.source import (
    NEWLINE,
    Source,
    Statement,
    argument,
    is_constant,
    literal_key,
    method_name,
    receiver,
)

__all__ = [
    "NEWLINE",
    "Expression",
    "Origin",
    "Rewrite",
    "Scalar",
    "Source",
    "Statement",
    "argument",
    "is_constant",
    "literal_key",
    "method_name",
    "receiver",
]
