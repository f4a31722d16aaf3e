"""Image files of any format, size and depth, as bytes of one shape."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from ..errors import InputError
from ..text import count
from .catalog import OnProgress, Pixels
from .room import room_for

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MOST_PIXELS = 170_000_000  # in one file; Pillow refuses a little above this
DARK = 16  # of 255. A whole folder that stays below it is on another scale.
OVERSHOOT = 0.1  # Resampling leaves floats a little outside their range.
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

Kind = Literal["bytes", "deep grey", "deep colour", "floats"]


class Scale:
    """Which value is white in files of more than 8 bits.

    A 16-bit file does not say that its sensor filled only 10 of them. One picture cannot tell
    either, since it may just be dark, so the brightest pixel in all the `files` decides.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self._files = files
        self._brightest: dict[Kind, float] = {}

    @property
    def notes(self) -> list[str]:
        """For the user, once the images are read."""
        if "deep grey" not in self._brightest or (bits := self._bits()) == 16:
            return []
        return [f"The 16-bit images have no value above {2**bits - 1}, and are read as {bits}-bit."]

    def to_bytes(self, image: "Image", kind: Kind) -> "Image":
        from PIL import Image

        if kind == "bytes":
            return image
        if kind == "deep colour":  # Pillow keeps only the upper byte of each value.
            if self._peak(kind, DARK) < DARK:
                raise ValueError(
                    "it has 16-bit colour, and only the lowest 12 bits are used: save it with 8"
                )
            return image
        values = np.asarray(image)
        low, high = values.min(), values.max()  # NaN fails every comparison below.
        if kind == "deep grey":
            if low < 0 or high >= 1 << 16:
                raise ValueError(f"its values run from {low} to {high}: scale them to 8 or 16 bits")
            return Image.fromarray((values >> (self._bits() - 8)).astype(np.uint8))
        if low >= -OVERSHOOT and high <= 1 + OVERSHOOT:
            return Image.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))
        fits = low >= -OVERSHOOT * high and high <= 255 * (1 + OVERSHOOT)
        if not fits or self._peak(kind, DARK) < DARK:
            raise ValueError(f"its floats run from {low:g} to {high:g}: scale them to 0-1")
        return image

    def _bits(self) -> int:
        """14 bits are read as 16. They keep 64 levels, and look just like a dim 16-bit folder."""
        peak = self._peak("deep grey", 1 << 12)
        return next((bits for bits in (8, 10, 12) if peak < 1 << bits), 16)

    def _peak(self, kind: Kind, enough: int) -> float:
        from PIL import Image

        if kind not in self._brightest:
            peak = 0.0
            for path in filter(Path.is_file, self._files):
                # A damaged file is named when its own turn comes.
                with suppress(Exception), Image.open(path) as file:
                    if _kind(file) == kind:
                        values = np.asarray(file.convert("RGB") if kind == "deep colour" else file)
                        peak = max(peak, float(values.max()))
                if peak >= enough:
                    break
            self._brightest[kind] = peak
        return self._brightest[kind]


def read_images(
    files: Sequence[Path],
    shape: tuple[int, int, int],
    scale: Scale,
    on_progress: OnProgress = lambda *_: None,
    spill: Path | None = None,
) -> Pixels:
    """All damaged files are named at once, so that they can be mended in one go."""
    _register_heic()
    pixels, damaged = room_for((len(files), *shape), spill), []
    for index, path in enumerate(files):
        try:
            pixels[index] = _read_image(path, shape, scale)
        except Exception as error:  # Pillow's decoders raise nearly every kind.
            damaged.append(f"{path} ({_cause(path, error)})")
        on_progress("Reading images", index + 1, len(files))
    if damaged:
        more = f", and {len(damaged) - 10:,} more" if len(damaged) > 10 else ""
        raise InputError(
            f"Cannot read {count(len(damaged), 'image')}: {', '.join(damaged[:10])}{more}. "
            "Replace or remove each."
        )
    return pixels


@cache
def _register_heic() -> bool:
    """HEIC is what iPhones save. Its decoder is not installed where it has no wheel."""
    try:
        import pillow_heif
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _cause(path: Path, error: Exception) -> str:
    if not _register_heic() and _is_heic(path):
        return "HEIC needs a decoder: run `pip install pillow-heif`, or convert it to JPEG"
    cause = getattr(error, "strerror", None) or str(error).partition(" file '")[0]
    return " ".join(cause.split())[:200] or type(error).__name__


def _is_heic(path: Path) -> bool:
    """By content, since a phone's picture is often just renamed to .jpg."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(12)
            return head[4:8] == b"ftyp" and head[8:] in HEIC_BRANDS
    return False


def _kind(file: "ImageFile") -> Kind:
    """Only before the file is loaded, which drops the record of how its values are stored."""
    if file.mode == "F":
        return "floats"
    if file.mode.startswith("I"):
        return "deep grey"
    is_deep = file.tile and re.search(";16[BLN]", str(file.tile[0].args))
    return "deep colour" if is_deep else "bytes"


def _read_image(path: Path, shape: tuple[int, int, int], scale: Scale) -> Pixels:
    from PIL import Image, ImageOps

    height, width, channels = shape
    if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
        raise ValueError("it is not a regular file")
    with Image.open(path) as file:
        if file.width * file.height > MOST_PIXELS:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels")
        kind = _kind(file)
        file.draft(None, (4 * width, 4 * height))  # A JPEG decodes much faster at a smaller scale.
        image = scale.to_bytes(ImageOps.exif_transpose(file), kind)
    if image.has_transparency_data:  # on white, as viewers show it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (width, height))
    return np.asarray(image).reshape(shape)
