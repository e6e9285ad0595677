"""Content digests."""

import hashlib


def compute_digest(*values: object) -> str:
    """Return 16 hexadecimal digits that identify the `repr` of `values`.

    Runs and outputs store these digests, so the function must not change.
    """
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
