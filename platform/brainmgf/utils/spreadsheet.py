"""Cells that a spreadsheet would run as formulas. A leading apostrophe keeps them text."""

import re

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SIGNED_NUMBER = re.compile(r"[-+][\d.e+-]+( (to|±) [-+]?[\d.]+)?")


def escape_formula(text: str) -> str:
    return f"'{text}" if _needs_escape(text) else text


def unescape_formula(text: str) -> str:
    """The inverse of `escape_formula`."""
    return text.removeprefix("'") if _needs_escape(text) else text


def _needs_escape(text: str) -> bool:
    """Also true of text that looks escaped already, so that escaping can be undone."""
    bare_text = text.lstrip("'")
    return bare_text.startswith(_FORMULA_PREFIXES) and not _SIGNED_NUMBER.fullmatch(bare_text)
