"""Fetch files from the Hugging Face hub, or from its local cache when the hub cannot be reached."""

from pathlib import Path

from rrlab.errors import InputError


def download_files(model: str, *patterns: str) -> Path:
    """Download the files of `model` that match `patterns`, and return the directory that holds them.

    Raises:
        InputError: The files are not cached, and the model is gated, unknown or unreachable.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns)))
    except Exception as error:  # The hub's errors have no common base class.
        raise _make_download_error(model, error) from error


def find_cached_snapshot(model: str, revision: str | None, cache_directory: Path | None) -> Path | None:
    """Return the directory of the cached files of `model` at `revision`, or None. The hub is not contacted."""
    from huggingface_hub import snapshot_download

    try:
        # Without the patterns, a snapshot that lacks any file of its repository is an error.
        snapshot = snapshot_download(
            model, revision=revision, cache_dir=cache_directory, local_files_only=True, allow_patterns=[]
        )
    except OSError, ValueError:  # `model` is not cached, or is no hub id.
        return None
    return Path(snapshot)


def list_file_sizes(model: str) -> dict[str, int]:
    """Return the size in bytes of each top-level file of `model`. Offline, only the cached files are listed.

    Raises:
        InputError: The hub does not list the model, and it is not cached.
    """
    from huggingface_hub import RepoFile, list_repo_tree

    try:
        return {entry.path: entry.size for entry in list_repo_tree(model) if isinstance(entry, RepoFile)}
    except Exception:  # The download uses the cache, or reports the cause.
        return list_directory_sizes(download_files(model, "config.json"))


def list_directory_sizes(directory: Path) -> dict[str, int]:
    """Return the size in bytes of each file in `directory`, following symbolic links."""
    return {path.name: path.stat().st_size for path in directory.iterdir() if path.is_file()}


def _make_download_error(model: str, error: Exception) -> InputError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return InputError(
            f"{model!r} is a gated model: accept its terms at https://huggingface.co/{model}, "
            "and set HF_TOKEN to a token of that account"
        )
    if isinstance(error, RepositoryNotFoundError):
        cause = "the hub has no such model, or it is private and needs HF_TOKEN"
    else:
        cause = str(error).strip().partition("\n")[0]
    return InputError(f"{model!r} is neither a path nor a model that downloads ({cause})")
