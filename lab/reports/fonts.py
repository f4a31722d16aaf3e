"""Fonts for the user's own names. Matplotlib's has no Chinese, so installed ones fill in."""

from collections.abc import Iterable
from contextlib import suppress

import matplotlib
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

DEFAULT = "DejaVu Sans"


def families_for(texts: Iterable[str]) -> list[str]:
    """The default, and then as many installed fonts as the other characters need."""
    families = [DEFAULT]
    if not (missing := _missing("".join(texts), families)):
        return families
    # Matplotlib's own list is cached, and so lacks any font that was installed since.
    for path in sorted(font_manager.findSystemFonts(), key=_plainest_first):
        with suppress(OSError, RuntimeError, ValueError):  # A font that cannot be used is no loss.
            font = FT2Font(path)
            found = {char for char in missing if font.get_char_index(ord(char))}
            # "Last Resort" claims every character, and draws a box for each.
            if (
                found
                and font.scalable
                and "lastresort" not in font.family_name.replace(" ", "").lower()
            ):
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= found
        if not missing:
            break
    return families


def can_draw(text: str) -> bool:
    """With the fonts that matplotlib is set to use at present."""
    return not _missing(text, matplotlib.rcParams["font.family"])


def _plainest_first(path: str) -> tuple[bool, bool, str]:
    name = path.lower()
    return any(word in name for word in ("bold", "black", "light", "thin")), "serif" in name, name


def _missing(text: str, families: Iterable[str]) -> set[str]:
    missing = {char for char in text if not (char.isascii() and char.isprintable())}
    for family in families if missing else ():
        path = font_manager.findfont(font_manager.FontProperties(family=[family]))
        font = font_manager.get_font(path)
        missing = {char for char in missing if not font.get_char_index(ord(char))}
    return missing
