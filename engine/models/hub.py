"""Model files from the Hugging Face hub, or from its cache when the hub can't be reached."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_session,
    hf_hub_download,
    hf_hub_url,
    scan_cache_dir,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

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
            hint = "an adapter goes in --lora-modules"
            if any(file.endswith(".gguf") for file in offered):
                hint = f"choose one of its GGUF files, as in {name}:Q4_K_M"
            raise ModelError(f"{name} has no config.json; {hint}")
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


def list_files(name: str, revision: str | None) -> tuple[str, list[str]]:
    """A revision's commit, and its files."""
    with _explained(name):
        try:
            listing = HfApi().model_info(name, revision=revision, timeout=_ANSWER_SECONDS)
        except Exception:
            if cached := _cached_files(name, revision):
                return cached
            raise
    return str(listing.sha), [sibling.rfilename for sibling in listing.siblings or ()]


def fetch_file(name: str, commit: str, file: str) -> Path:
    with _explained(name):
        path = Path(hf_hub_download(name, file, revision=commit))
    return path


def fetch_opening(name: str, commit: str, file: str, size: int, scratch: Path) -> Path:
    """The file if it is cached. Else one as long, in `scratch`, with a hole after `size` bytes."""
    if isinstance(cached := try_to_load_from_cache(name, file, revision=commit), str):
        return Path(cached)
    url, headers = hf_hub_url(name, file, revision=commit), build_hf_headers()
    headers |= {"Range": f"bytes=0-{size - 1}", "Accept-Encoding": "identity"}
    with (
        _explained(name),
        get_session().stream("GET", url, headers=headers, timeout=_ANSWER_SECONDS) as response,
        (scratch / "opening").open("wb") as opening,
    ):
        response.raise_for_status()
        for piece in response.iter_bytes():
            opening.write(piece)
            if opening.tell() >= size:  # A mirror may ignore the range.
                break
        whole = response.headers.get("Content-Range") or response.headers["Content-Length"]
        opening.truncate(int(whole.rpartition("/")[2]))
    return scratch / "opening"


def _cached_files(name: str, revision: str | None) -> tuple[str, list[str]] | None:
    """Files that were fetched by commit leave no note of a branch, so the default is the newest."""
    with suppress(errors.CacheNotFound):
        revisions = [
            cached
            for repository in scan_cache_dir(constants.HF_HUB_CACHE).repos
            if (repository.repo_type, repository.repo_id) == ("model", name)
            for cached in repository.revisions
            if revision in (None, cached.commit_hash, *cached.refs)
        ]
        if newest := max(revisions, key=lambda cached: cached.last_modified, default=None):
            paths = (file.file_path.relative_to(newest.snapshot_path) for file in newest.files)
            return newest.commit_hash, [path.as_posix() for path in paths]
    return None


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
