"""Image files: their limits, their data URLs, and their pixels."""

import base64
import hashlib
import io
import re
from typing import TYPE_CHECKING

from affix.utils.sizes import format_size

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 2**26

_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG\r\n)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF....WEBP)", re.S
)
_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.I)
# Its messages, and the others here, go on from the image's name.
TOO_LARGE = f"is larger than the limit of {format_size(MAX_IMAGE_BYTES)}"


def image_format(data: bytes) -> str | None:
    """By its content, since clients often declare the wrong type."""
    return found.lastgroup if (found := _SIGNATURE.match(data)) else None


def data_url(data: bytes) -> str:
    return f"data:image/{image_format(data)};base64,{base64.b64encode(data).decode()}"


def read_data_url(url: str) -> bytes:
    """Raises `ValueError`."""
    if not (opening := _DATA_URL.match(url)):
        raise ValueError("isn't a data URL of the form data:image/png;base64,...")
    if len(url) > 2 * MAX_IMAGE_BYTES:
        raise ValueError(TOO_LARGE)
    digits = "".join(url[opening.end() :].split())
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), "-_", validate=True)
    except ValueError:
        raise ValueError("isn't valid base64") from None


def decode_image(data: bytes) -> "Picture":
    """Upright and in RGB, as transformers' `load_image` gives it. Raises `ValueError`."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(TOO_LARGE)
    if not (kind := image_format(data)):
        raise ValueError("isn't a PNG, JPEG or WebP image" if data else "is empty")
    try:
        picture = Image.open(io.BytesIO(data), formats=[kind])  # Reads only the header.
        if picture.width * picture.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        return ImageOps.exif_transpose(picture).convert("RGB")
    except Image.DecompressionBombError:
        raise ValueError(f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many unrelated classes.
        reason = "its header can't be read" if type(error) is UnidentifiedImageError else error
        raise ValueError(f"is a damaged {kind.upper()} image: {reason}") from None


def image_id(picture: "Picture") -> str:
    """Its public id as a span, the same for every model and every file with these pixels."""
    digest = hashlib.sha256(b"\xffimage %d %d " % picture.size)  # No text has that byte.
    digest.update(picture.tobytes())
    return digest.hexdigest()[:32]
