"""What the survey learns about low precision, and about a GPU that is not there."""

from advisor.model.base import Record


class Preview(Record):
    pass


class LowPrecision(Record):
    pass
