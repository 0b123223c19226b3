"""Map tool names to the identifiers that providers accept."""

import re
lazy from hashlib import sha256


def wire_name(name: str) -> str:
    """Return `name` if every provider accepts it, or else a valid name that is unique to it."""
    if (
        name.isascii()
        and len(name) <= 64
        and name.replace("-", "_").isidentifier()
        and name[0] != "-"
    ):
        return name
    stem = "_".join(re.findall(r"[A-Za-z0-9]+", name))
    if not stem[:1].isalpha():
        stem = f"tool_{stem}".rstrip("_")
    return f"{stem[:55]}_{sha256(name.encode(errors='surrogatepass')).hexdigest()[:8]}"
