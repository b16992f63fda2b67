"""How the converter reports. What it refuses is a `ValueError`, and what it loses is a warning."""

import warnings
from collections.abc import Iterable


class ConversionWarning(UserWarning):
    """The conversion went through, but something was rounded, assumed or left out."""


def warn(message: str) -> None:
    warnings.warn(message, ConversionWarning, stacklevel=2)


def listed(names: Iterable[object]) -> str:
    """The first few of `names`, so that a message about a whole model stays one short line."""
    shown = sorted(map(repr, names))
    rest = f" and {len(shown) - 3} more" if len(shown) > 3 else ""
    return f"[{', '.join(shown[:3])}{rest}]"
