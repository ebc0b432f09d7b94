"""Model files from the Hugging Face hub, or from its cache when the hub can't be reached."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, errors, hf_hub_download, try_to_load_from_cache

from affix.engine.errors import ModelError

_ANSWER_SECONDS = 10


def fetch_description(name: str, revision: str | None, files: Sequence[str]) -> Path:
    """The snapshot folder, with config.json and whichever of the small `files` the model has."""
    with _explained(name):
        try:
            listing = HfApi().model_info(name, revision=revision, timeout=_ANSWER_SECONDS)
        except errors.HFValidationError:
            raise
        except Exception:
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
            if isinstance(cached, str):
                return Path(cached).parent
            raise
        offered = {sibling.rfilename for sibling in listing.siblings or ()}
        if "config.json" not in offered:
            raise ModelError(f"{name} has no config.json; GGUF files and adapters aren't supported")
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    fetch_files(name, folder, [file for file in files if file in offered])
    return folder


def fetch_files(name: str, snapshot: Path, files: Sequence[str]) -> None:
    """Adds what `snapshot` lacks of `files`. One that the model doesn't have is left out."""
    with _explained(name):
        for file in files:
            if not (snapshot / file).exists():
                try:
                    hf_hub_download(name, file, revision=snapshot.name)
                except errors.RemoteEntryNotFoundError:
                    continue


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError as error:
        raise ModelError(f"{name} is neither a folder nor the name of a hub model") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{name} is gated: accept its terms on the hub, and set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no such revision on the hub") from error
    except Exception as error:
        # The hub's client raises its HTTP library's own errors, and that library varies.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise ModelError(
                f"{name} is not a folder, and the hub doesn't offer it (HTTP {status}); "
                "check the name, or set HF_TOKEN for a private model"
            ) from error
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(
            f"{name} is not in the cache, and can't be downloaded: {reason}"
        ) from error
