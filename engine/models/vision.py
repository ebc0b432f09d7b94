"""A checkpoint's image processor and vision tower, both of which are transformers' own."""

import json
import logging
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from affix.engine.errors import ModelError, RequestError
from affix.engine.models.checkpoint import fetch_weights
from affix.engine.models.families.reading import typed_config
from affix.engine.models.spec import ModelSpec
from affix.utils.images import decode_image

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image as Picture

logger = logging.getLogger(__name__)

_PROCESSORS = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "gemma3": "Gemma3", "gemma4": "Gemma4"}
_TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_position_ids", "image_grid_thw")
_OTHER_MODULES = ("text_model", "language_model", "audio_tower", "embed_audio")
_ALL_BUT_A_TOWERS_SCALES = "^(?!.*(vision|visual|connector|projector).*scale)"


class ImageProcessor:
    """The one in Pillow, whose pixels are the same whether or not torchvision is installed."""

    def __init__(self, spec: ModelSpec) -> None:
        import transformers

        assert spec.vision
        self._vision = spec.vision
        loader = getattr(
            transformers, f"{_PROCESSORS.get(spec.family, 'Qwen2VL')}ImageProcessorPil"
        )
        try:
            self._processor = loader.from_pretrained(spec.folder, local_files_only=True)
        except Exception as error:  # Its validation raises errors of many unrelated classes.
            raise ModelError(f"can't read the image processor of {spec.name}: {error}") from error
        self._options: dict[str, Any] = {"return_row_col_info": True} if self.splits else {}
        if spec.family == "gemma3":
            self._options = {"do_pan_and_scan": False}

    @property
    def splits(self) -> bool:
        return not self._vision.brackets

    @property
    def settings(self) -> str:
        """All that it does to an image depends on these."""
        return json.dumps(self._processor.to_dict(), sort_keys=True, default=str)

    def __call__(self, picture: "Picture", **options: Any) -> Any:
        return self._processor([picture], return_tensors="pt", **self._options, **options)

    def grid(self, picture: "Picture") -> tuple[int, int]:
        """The rows and columns of its tiles if it `splits`, or else of its tokens."""
        made = self(picture, do_rescale=False, do_normalize=False)
        if self.splits:
            return int(made["rows"][0][0]), int(made["cols"][0][0])
        if self._vision.axes:
            _, rows, columns = (made["image_grid_thw"][0] // self._processor.merge_size).tolist()
            return rows, columns
        return 1, self._vision.tile_tokens or int(made["num_soft_tokens_per_image"][0])


class VisionTower:
    """Use it from one thread at a time."""

    def __init__(self, spec: ModelSpec, device: "torch.device", dtype: "torch.dtype") -> None:
        """Loading changes torch's default type for a moment, so it can't run beside the steps."""
        self._device, self._dtype = device, dtype
        self._loaded: tuple[ImageProcessor, Any] | str
        try:
            self._loaded = ImageProcessor(spec), _load_tower(spec, dtype).to(device)
        except ModelError as error:
            logger.warning("images will be refused: %s", error)
            self._loaded = str(error)

    def encode(self, file: bytes) -> NDArray[np.float32]:
        """[tokens, width]: the embeddings, and then what each of the first layers adds to them."""
        import torch

        if isinstance(self._loaded, str):
            raise RequestError(self._loaded)
        processor, model = self._loaded
        made = processor(decode_image(file))
        # On a stream of its own, or the steps' kernels would queue behind the tower's.
        stream: Any = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None  # type: ignore[no-untyped-call]
        with torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
            given = {name: made[name].to(self._device) for name in _TOWER_INPUTS if name in made}
            given["pixel_values"] = given["pixel_values"].to(self._dtype)
            # A tile at a time takes a small part of the memory.
            tiles = range(given["pixel_values"].shape[1]) if processor.splits else ()
            pieces = [{k: v[:, at : at + 1] for k, v in given.items()} for at in tiles] or [given]
            rows = []
            for piece in pieces:
                result = model.get_image_features(**piece, return_dict=True)
                layers = result.pooler_output, *(result.get("deepstack_features") or ())
                rows.append(torch.cat([torch.cat([*each]) for each in layers], -1))
            return torch.cat(rows).flatten(0, -2).float().cpu().numpy()


def _load_tower(spec: ModelSpec, dtype: "torch.dtype") -> Any:
    from transformers import MODEL_MAPPING
    from transformers.utils.logging import disable_progress_bar

    fetch_weights(spec)
    config = typed_config(spec.family, json.loads((spec.folder / "config.json").read_bytes()))
    whole: Any = MODEL_MAPPING[type(config)]

    def without_text(model: Any, config: Any) -> None:
        whole.__init__(model, config)  # On the meta device, so it takes no memory.
        for name in _OTHER_MODULES:
            setattr(model, name, None)
        model._keys_to_ignore_on_load_unexpected = {_ALL_BUT_A_TOWERS_SCALES}

    # transformers renames older checkpoints' tensors only for classes that look like its own.
    members = {"__init__": without_text, "__module__": whole.__module__}
    tower: Any = type(whole.__name__, (whole,), members)
    disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model, report = tower.from_pretrained(
            spec.folder,
            config=config,
            dtype=dtype,
            local_files_only=True,
            use_safetensors=True,
            output_loading_info=True,
        )
    except Exception as error:
        raise ModelError(f"can't load the vision tower of {spec.name}: {error}") from error
    if scales := report["unexpected_keys"]:
        raise ModelError(f"the vision tower of {spec.name} is quantized: it has {min(scales)}")
    if missing := report["missing_keys"]:
        raise ModelError(f"the weights of {spec.name} lack its vision tower's {min(missing)}")
    return model
