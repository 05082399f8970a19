"""The canonical form of an id, by which tables, BIDS trees, file names and stacked arrays match."""

import re
import unicodedata
from decimal import Decimal

_BIDS_PREFIX = re.compile(r"^(sub[-_ ])+")
_GROUPED_INTEGER = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_FLOAT = re.compile(r"\d+[.,]0+|\d(\.\d+)?e\+\d\d")
# A separator between two digits is significant: 1-11 is not 11-1.
_SEPARATOR = re.compile(r"(?<=[^\W\d_])-(?=\w)|(?<=\d)-(?=[^\W\d_])")
_ZERO_PADDING = re.compile(r"(?<![\d.])0+(?=\d)")


def normalize_text(text: str) -> str:
    """Return `text` without differences of case, Unicode form, whitespace or invisible characters."""
    if not text.isascii():
        visible = (char for char in text if unicodedata.category(char) != "Cf")
        text = unicodedata.normalize("NFKC", "".join(visible))
    return " ".join(text.casefold().split())


def normalize_id(value: object) -> str:
    """Return the key by which participant or family ids are compared. It is not for display.

    `007`, `7`, `7.0` and `sub-07` have one key, as do `NDAR_A1` and `sub-NDARA01`. `value` may be
    a string or a number. Two ids of one source with the same key may be two participants, so the
    caller must report them.
    """
    text = _BIDS_PREFIX.sub("", normalize_text(str(value)))
    if _GROUPED_INTEGER.fullmatch(text):
        text = text.replace(",", "")
    elif _FLOAT.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        text = str(int(number))
    text = re.sub(r"[-_ \u2010-\u2015]+", "-", text)
    return _SEPARATOR.sub("", _ZERO_PADDING.sub("", text))
