"""From an image's file to the tokens that stand for it in a prompt."""

import hashlib
from functools import cached_property
from itertools import groupby

from affix.engine.errors import ModelError
from affix.engine.models.spec import ModelSpec
from affix.engine.models.vision import ImageProcessor
from affix.engine.requests.layout import Encoding, ImageFile, InputRange
from affix.engine.text.parts import ImageMarkup, PromptImage, markup_tokens
from affix.engine.text.tokenizer import Tokenizer
from affix.utils.images import decode_image, image_id
from affix.utils.memo import Memo

_REMEMBERED_WEIGHT = 2**23
_FILE_WEIGHT = 128
_AROUND = "<fake_token_around_image>"

Grid = tuple[int, int]


class ImageReader:
    """Safe to call from several threads."""

    def __init__(self, spec: ModelSpec, tokenizer: Tokenizer) -> None:
        self._spec = spec
        self._tokenizer = tokenizer
        self._files: Memo[tuple[str, bytes], tuple[str, Grid]] = Memo(_REMEMBERED_WEIGHT)
        self._grids: Memo[tuple[int, int], Grid] = Memo(_REMEMBERED_WEIGHT)
        self._tokens: Memo[Grid, tuple[int, ...]] = Memo(_REMEMBERED_WEIGHT)

    def read(self, file: bytes, tenant: str) -> PromptImage:
        """Raises `ValueError`, whose message goes on from the image's name."""
        if not (vision := self._spec.vision):
            raise ValueError("can't be used: this model reads only text")
        try:
            markup, (processor, settings) = self._markup, self._processor
        except ModelError as error:
            raise ValueError(f"can't be used: {error}") from error

        def measure() -> tuple[str, Grid]:
            picture = decode_image(file)
            try:
                grid = self._grids.get(picture.size, 0, lambda: processor.grid(picture))
            except ValueError as error:
                raise ValueError(f"has a shape that this model can't take: {error}") from None
            return image_id(picture), grid

        # By tenant, so that none can tell from the time taken what another has sent.
        id, grid = self._files.get((tenant, hashlib.sha256(file).digest()), _FILE_WEIGHT, measure)
        identity = hashlib.sha256(f"image {id} {settings}".encode()).digest()
        image = ImageFile(file, identity, grid if vision.axes else None, bool(vision.bidirectional))
        tokens = self._tokens.find(grid) or self._spelled(grid)
        self._tokens.put(grid, len(tokens), tokens)
        inputs, start, first = [], 0, 0
        for token, run in groupby(tokens):
            length = len([*run])
            if token == vision.token:
                own = b"%b %d" % (identity, first)
                inputs.append(InputRange(start, length, own, image=image, first=first))
                first += length
            start += length
        return PromptImage(id, Encoding(tokens, inputs=tuple(inputs)), markup)

    @cached_property
    def _processor(self) -> tuple[ImageProcessor, str]:
        return (processor := ImageProcessor(self._spec)), processor.settings

    @cached_property
    def _markup(self) -> ImageMarkup:
        vision = self._spec.vision
        assert vision
        if self._spec.family == "gemma3":
            return ImageMarkup(self._text_of(vision.brackets[0]), "\n\n")
        written = (*vision.brackets[:1], vision.token, *vision.brackets[1:])
        return ImageMarkup("".join(map(self._text_of, written if vision.axes else [vision.token])))

    def _text_of(self, token: int) -> str:
        if token not in self._tokenizer.control_tokens:
            raise ModelError(f"its tokenizer has no special token {token}, which marks an image")
        return self._tokenizer.token_bytes(token).decode()

    def _spelled(self, grid: Grid) -> tuple[int, ...]:
        vision = self._spec.vision
        assert vision
        rows, columns = grid
        if vision.brackets:
            return vision.brackets[0], *(vision.token,) * (rows * columns), vision.brackets[1]
        tile, text = self._markup.marker * vision.tile_tokens, ""
        for row in range(1, rows + 1):
            text += "".join(f"{_AROUND}<row_{row}_col_{n + 1}>{tile}" for n in range(columns))
            text += "\n\n" if row == rows else "\n"
        return markup_tokens(self._tokenizer, f"{text}{_AROUND}<global-img>{tile}{_AROUND}")
