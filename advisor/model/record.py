"""The base of every record. The launcher and the probe share the records' classes, and exchange them as JSON."""

import dataclasses
import json
from typing import TYPE_CHECKING, Any

IS_IN_THE_PROBE = __name__.startswith("_advisor")

if TYPE_CHECKING or not IS_IN_THE_PROBE:
    from pydantic import BaseModel, ConfigDict

    class Record(BaseModel):
        model_config = ConfigDict(frozen=True)

else:

    class Record:
        """The script's process imports nothing on our account. A record is filled in there, and checked on arrival."""

        def __init__(self, **fields: object) -> None:
            vars(self).update(fields)


def as_json(record: object) -> Any:
    """In the probe: a record or a dataclass as plain values."""
    return json.loads(json.dumps(record, default=_fields))


def _fields(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Record):
        return vars(value)
    if isinstance(value, set | frozenset):
        return list(value)
    raise TypeError(f"a record cannot hold a {type(value).__name__}")
