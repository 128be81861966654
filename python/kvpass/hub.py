"""The Hugging Face hub's names and errors. Its client finds the token and the offline switch by itself."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kvpass.errors import KVPassError, one_line


def is_hub_id(name: object) -> bool:
    return isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None


def check_revision(model: object, revision: object, *, is_local: bool) -> None:
    if revision is None:
        return
    # The client makes a path in its cache of it.
    if not isinstance(revision, str) or {"", ".", ".."} & set(revision.split("/")):
        raise KVPassError(f"--revision must be a branch, a tag or a commit, not {revision!r:.60}")
    if is_local:
        raise KVPassError(f"--revision is for a hub id, but {model} is on this machine")


@contextmanager
def downloading(hub_id: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except KVPassError:
        raise
    except errors.GatedRepoError as error:
        raise KVPassError(f"{hub_id} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except errors.RepositoryNotFoundError as error:
        raise KVPassError(
            f"{hub_id} is neither a local path nor a model on the hub (a private one needs HF_TOKEN)"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise KVPassError(f"{hub_id} has no branch, tag or commit {revision or 'main'!r}") from error
    except errors.IncompleteSnapshotError as error:
        raise KVPassError(f"{hub_id} is only partly downloaded: {one_line(error)}") from error
    except Exception as error:  # the client lets its HTTP library's errors through
        if constants.HF_HUB_OFFLINE:
            raise KVPassError(
                f"{hub_id} is no local path and has not been downloaded; unset HF_HUB_OFFLINE to fetch it"
            ) from error
        raise KVPassError(
            f"{hub_id} is no local path, and the hub did not deliver it: {one_line(error)}"
        ) from error


def files_on_hub(hub_id: str, revision: str | None) -> list[str]:
    from huggingface_hub import HfApi

    with downloading(hub_id, revision):
        return HfApi().list_repo_files(hub_id, revision=revision)


def download(
    hub_id: str, revision: str | None, patterns: Sequence[str], needed: Sequence[str] | None = None
) -> Path:
    """The folder of a commit's files. Where the hub is out of reach, those that are `needed` will do."""
    from huggingface_hub import errors, snapshot_download

    fetch = partial(snapshot_download, hub_id, revision=revision, ignore_patterns="*/*")
    with downloading(hub_id, revision):
        try:
            return Path(str(fetch(allow_patterns=list(patterns))))
        except errors.IncompleteSnapshotError:
            return Path(
                str(fetch(allow_patterns=list(patterns if needed is None else needed), local_files_only=True))
            )
