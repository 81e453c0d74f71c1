"""The ledger of a whole job, from the scout alone. docs/ledger.md has the method."""

from advisor.features.ledger.rows import ledger_of

__all__ = ["ledger_of"]
