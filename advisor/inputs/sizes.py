"""Reads an amount of memory, such as `12GB`."""

import re

SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", re.IGNORECASE)


def bytes_of(size: str) -> int:
    """`GB` is a thousand `MB`. `GiB`, and a bare `G` as SLURM writes it, are 1024 of the next smaller unit."""
    match = SIZE.fullmatch(size.strip())
    if not match or not float(match[1]):
        raise ValueError("should be a size above zero with its unit, such as 12GB or 1500MB")
    base = 1000 if size.strip().upper().endswith("B") and not match[3] else 1024
    return round(float(match[1]) * int(base ** ("MGT".index(match[2].upper()) + 2)))
