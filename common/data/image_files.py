"""Read image files of any format, size and bit depth into one uint8 array."""

import io
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from ..errors import InputError
from ..text import pluralize
from .catalog import Indices, OnProgress, Pixels, Resize

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile as OpenImage

MAX_PIXELS = 170_000_000  # In one file. Pillow's own limit is a little higher.
MAX_BYTES_IN_MEMORY = 256 << 20  # A larger array goes to the disk, where that is allowed.
MAX_DAMAGED_SHOWN = 10
DARK = 16  # Out of 255. If a whole folder stays below this value, it uses another scale.
OVERSHOOT = 0.1  # Resampling leaves floats up to this fraction outside their range.
HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

PixelFormat = Literal["8-bit", "16-bit gray", "16-bit color", "float"]


class EncodedImage(io.BytesIO):
    """The content of an image file that is stored in a row of another file."""

    def __init__(self, content: bytes, file: Path, row: int) -> None:
        super().__init__(content)
        self._place = file, row

    def __repr__(self) -> str:
        file, row = self._place
        return f"row {row:,} of {file}"


ImageFile = Path | str | EncodedImage


class ImageFiles(Protocol):
    """Image files that can be counted, and iterated over more than once."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[ImageFile]: ...


class UnknownBitDepthError(Exception):
    """An image's scale would have to be inferred from other images, and that is not allowed."""


class BitDepthConverter:
    """Converts 16-bit and floating-point images to 8 bits, with one scale for a set of files.

    A 16-bit file does not say whether its sensor filled only 10 of the bits. One image cannot tell
    either, because it may just be dark. So the brightest pixel in all the `files` sets the scale.

    Args:
        files: The files that share the scale.
        bit_depth: The number of bits in use. If it is given, no pixel affects the scale.
        may_infer: Whether the brightest pixel may set the scale. If not, `bit_depth` is needed.
        find_others: Finds further files that share the scale. It is not called for 8-bit images.
    """

    def __init__(
        self,
        files: ImageFiles,
        bit_depth: int | None = None,
        *,
        may_infer: bool = True,
        find_others: Callable[[], Iterable[ImageFile]] = tuple,
    ) -> None:
        self._files = files
        self._find_others = find_others
        self._bit_depth = bit_depth
        self._may_infer = may_infer
        self._brightest: dict[PixelFormat, float] = {}

    @property
    def notes(self) -> list[str]:
        """A note for the user if 16-bit images were read as having fewer bits, such as 12.

        Read this property after the images have been converted.
        """
        if "16-bit gray" not in self._brightest or (bits := self._used_bits()) == 16:
            return []
        return [f"The 16-bit images have no value above {2**bits - 1}, and are read as {bits}-bit."]

    def to_8_bits(self, image: "Image", pixel_format: PixelFormat) -> "Image":
        """Return the image with values from 0 to 255. Raise ValueError if its scale is unclear."""
        from PIL import Image

        if pixel_format == "8-bit":
            return image
        if pixel_format == "16-bit color":  # Pillow keeps only the upper byte of each value.
            if self._brightest_value(pixel_format, stop_at=DARK) < DARK:
                raise ValueError(
                    "it has 16-bit colour, and only the lowest 12 bits are used: save it with 8"
                )
            return image
        values = np.asarray(image)
        low, high = values.min(), values.max()  # A NaN fails every comparison below.
        if pixel_format == "16-bit gray":
            if low < 0 or high >= 1 << 16:
                raise ValueError(f"its values run from {low} to {high}: scale them to 8 or 16 bits")
            shifted = values >> (self._used_bits() - 8)  # A hot pixel may exceed `bit_depth`.
            return Image.fromarray(shifted.clip(max=255).astype(np.uint8))
        if low >= -OVERSHOOT and high <= 1 + OVERSHOOT:
            return Image.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))
        is_within_255 = low >= -OVERSHOOT * high and high <= 255 * (1 + OVERSHOOT)
        if not is_within_255 or self._brightest_value(pixel_format, stop_at=DARK) < DARK:
            raise ValueError(f"its floats run from {low:g} to {high:g}: scale them to 0-1")
        return image

    def _used_bits(self) -> int:
        """Return how many of their 16 bits the gray images really use.

        This is the user's `bit_depth` if given. Otherwise it is the smallest of 8, 10, 12 and 16
        that can hold the brightest pixel. 14 is never chosen, because such images look just like
        dim 16-bit ones. Read as 16-bit, they still have 64 gray levels after conversion to 8 bits.
        """
        if self._bit_depth:
            return self._bit_depth
        brightest = self._brightest_value("16-bit gray", stop_at=1 << 12)
        return next((bits for bits in (8, 10, 12) if brightest < 1 << bits), 16)

    def _brightest_value(self, pixel_format: PixelFormat, stop_at: int) -> float:
        """Return the highest pixel value among the image files of one format, such as 16-bit gray.

        The search stops as soon as it finds a value of at least `stop_at`. If the user has given a
        bit depth, no file is read, and the highest possible value is returned.
        """
        from PIL import Image

        if self._bit_depth:
            highest = (1 << self._bit_depth) - 1
            return highest >> 8 if pixel_format == "16-bit color" else highest
        if not self._may_infer:
            raise UnknownBitDepthError
        if pixel_format not in self._brightest:
            brightest = 0.0
            for path in filter(_is_regular, chain(self._files, self._find_others())):
                # `read_images` reports a damaged file when it gets to it.
                with suppress(Exception), Image.open(path) as file:
                    if _pixel_format(file) == pixel_format:
                        image = file.convert("RGB") if pixel_format == "16-bit color" else file
                        brightest = max(brightest, float(np.asarray(image).max()))
                if brightest >= stop_at:
                    break
            self._brightest[pixel_format] = brightest
        return self._brightest[pixel_format]


def read_images(
    files: ImageFiles,
    shape: tuple[int, int, int],
    converter: BitDepthConverter,
    on_progress: OnProgress = lambda *_: None,
    spill_dir: Path | None = None,
    resize: Resize | None = None,
) -> Pixels:
    """Read the files, and crop and resize each image to `shape` (height, width, channels).

    The result is one uint8 array of all the images.

    If `spill` names a folder, a large result goes into a temporary file there and not into memory.
    Without `resize`, the center of each image is taken.

    Raises:
        InputError: If any file is damaged. It lists them together, so that they can be fixed
            together.
    """
    _register_heic()
    pixels = _allocate_images((len(files), *shape), spill_dir)
    damaged = []
    for index, path in enumerate(files):
        try:
            pixels[index] = _read_image(path, shape, converter, resize)
        except UnknownBitDepthError:
            raise InputError(
                f"{path} has more than 8 bits for each value, and under record dp the other images "
                "must not decide its scale. Start the run with --bit-depth, such as 12 for values "
                "up to 4,095 or 16 for values up to 65,535."
            ) from None
        except Exception as error:  # Pillow's decoders raise nearly every kind of error.
            damaged.append(f"{path} ({_describe_read_error(path, error)})")
        on_progress("Reading images", index + 1, len(files))
    if damaged:
        shown = ", ".join(damaged[:MAX_DAMAGED_SHOWN])
        if len(damaged) > MAX_DAMAGED_SHOWN:
            shown += f", and {len(damaged) - MAX_DAMAGED_SHOWN:,} more"
        raise InputError(
            f"Cannot read {pluralize(len(damaged), 'image')}: {shown}. Replace or remove each."
        )
    return pixels


def select_images(pixels: Pixels, rows: Indices, spill_dir: Path | None) -> Pixels:
    """Return `pixels[rows]`. A large result goes into a temporary file in `spill_dir`, if given."""
    selected = _allocate_images((len(rows), *pixels.shape[1:]), spill_dir)
    for start in range(0, len(rows), 256):
        selected[start : start + 256] = pixels[rows[start : start + 256]]
    return selected


def _allocate_images(shape: tuple[int, ...], spill_dir: Path | None) -> Pixels:
    """Return an empty array, which is memory-mapped if it is large and `spill_dir` is given.

    The mapped file has no name, so it disappears with the array, even after a crash.
    """
    size = math.prod(shape)
    if spill_dir is None or size <= MAX_BYTES_IN_MEMORY:
        return np.empty(shape, np.uint8)
    spill_dir.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(spill_dir).free < 2 * size:  # A mapped file cannot report a full disk.
        raise InputError(
            f"The images take {size / 1e9:.1f} GB, and {spill_dir} needs room for twice that. "
            "Choose another --cache-dir, or lower --image-size."
        )
    with tempfile.TemporaryFile(dir=spill_dir) as file:
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=shape))


def _read_image(
    path: ImageFile,
    shape: tuple[int, int, int],
    converter: BitDepthConverter,
    resize: Resize | None,
) -> Pixels:
    from PIL import Image, ImageOps

    height, width, channels = shape
    if not _is_regular(path) and Path(str(path)).exists():  # Opening a pipe would block forever.
        raise ValueError("it is not a regular file")
    with Image.open(path) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")
        pixel_format = _pixel_format(file)
        if not resize:  # A JPEG decodes much faster at a smaller scale, but to other pixels.
            file.draft(None, (4 * width, 4 * height))
        elif max(file.size) * width * height > min(file.size) * MAX_PIXELS:
            raise ValueError("it is too narrow")  # A processor enlarges it before it crops it.
        image = converter.to_8_bits(ImageOps.exif_transpose(file), pixel_format)
    if image.has_transparency_data:  # Put it on a white background, as image viewers do.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if resize:
        return resize(image.convert("RGB"))[..., :channels]
    return np.asarray(ImageOps.fit(image, (width, height))).reshape(shape)


def _is_regular(file: ImageFile) -> bool:
    return isinstance(file, EncodedImage) or os.path.isfile(file)  # noqa: PTH113


def _pixel_format(file: "OpenImage") -> PixelFormat:
    """Return an image file's pixel format: 8-bit, 16-bit gray, 16-bit color or float.

    Call this before the pixels are loaded, after which Pillow no longer shows 16-bit color.
    """
    if file.mode == "F":
        return "float"
    if file.mode.startswith("I"):
        return "16-bit gray"
    is_16_bit = file.tile and re.search(";16[BLN]", str(file.tile[0].args))
    return "16-bit color" if is_16_bit else "8-bit"


@cache
def _register_heic() -> bool:
    """Let Pillow open HEIC, which iPhones save. Return False if the decoder is not installed."""
    try:
        import pillow_heif  # It is left out on platforms for which it has no wheel.
    except ImportError:
        return False
    pillow_heif.register_heif_opener()
    return True


def _is_heic(path: Path) -> bool:
    """Detect HEIC by content, because a phone's picture is often just renamed to .jpg."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(12)
            return head[4:8] == b"ftyp" and head[8:] in HEIC_BRANDS
    return False


def _describe_read_error(path: ImageFile, error: Exception) -> str:
    if not _register_heic() and _is_heic(Path(str(path))):
        return "HEIC needs a decoder: run `pip install pillow-heif`, or convert it to JPEG"
    cause = getattr(error, "strerror", None) or re.split(" file (?:'|row )", str(error))[0]
    return " ".join(cause.split())[:200] or type(error).__name__
