"""The one exception for a user's mistake."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in a setting or a file, as one sentence that names it and the remedy.

    A constructor knows its argument but not its place in the config. It passes the argument's name as `key`,
    which starts the sentence, and whoever builds it from a config puts the place in front with `within`.
    """

    def __init__(self, text: str, key: str | None = None) -> None:
        super().__init__(f"{key} {text}" if key else text)
        self.text, self.key = text, key

    def within(self, section: str) -> "UserError":
        return UserError(self.text, f"{section}.{self.key}") if self.key else self


def suggest(name: str, choices: Iterable[str]) -> str:
    """Returns the end of a sentence about an unknown name: the closest choice, or else all of them."""
    choices = list(choices)
    if closest := get_close_matches(name, choices, n=1, cutoff=0.7):
        return f"did you mean {closest[0]}?"
    return f"choose from {listing(choices, 20)}." if choices else "remove it."


def listing(names: Iterable[object], most: int = 5) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def describe(error: BaseException) -> str:
    """Returns an error as one line, for a table."""
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"
