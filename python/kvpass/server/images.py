"""Images from data URLs. The server fetches no URL and opens no path that a client names."""

import base64
import io
import re
from typing import Any

from kvpass.server.errors import ApiError

MAX_IMAGES, MAX_PIXELS = 8, 2**25  # in a request
_MAX_ASPECT = 200  # a processor may scale the short side up, and the long one with it
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # some of Pillow's others run programs


def _refusal(message: str) -> ApiError:
    return ApiError(400, message, "invalid_image", "messages")


class ImageDecoder:
    """For one request."""

    def __init__(self) -> None:
        self.count = self._pixels = 0

    def decode(self, url: object) -> Any:
        if not isinstance(url, str) or not (start := re.match(r"data:[^,]{0,100};base64,", url)):
            raise _refusal(
                "an image must be a data URL in base64: the server fetches no URL and opens no file"
            )
        self.count += 1
        if self.count > MAX_IMAGES:
            raise _refusal(f"a request may have at most {MAX_IMAGES} images")
        from PIL import Image, ImageOps  # here, as only a model that takes images needs it

        too_large = _refusal(f"the images of a request may have at most {MAX_PIXELS:,} pixels")
        try:
            image = Image.open(io.BytesIO(base64.b64decode(url[start.end() :])), formats=_FORMATS)
            if max(image.size) > _MAX_ASPECT * min(image.size):
                raise _refusal(f"an image's long side may be at most {_MAX_ASPECT} times its short one")
            self._pixels += image.width * image.height
            if self._pixels > MAX_PIXELS:
                raise too_large
            return ImageOps.exif_transpose(image)  # a decoded copy
        except Image.DecompressionBombError as error:
            raise too_large from error
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise _refusal(f"an image is damaged, or is none of {', '.join(_FORMATS)}") from error
