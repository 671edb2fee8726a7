"""Text for plots."""

_LONGEST = 32  # characters


def ending(text: str) -> str:
    """Returns a value for an axis tick. A long one keeps its end, which says most of a path, and shows the cut."""
    return text if len(text) <= _LONGEST else f"…{text[1 - _LONGEST :]}"
