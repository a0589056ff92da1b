"""Fetches one file from the Hub, and tells a file that does not exist from one that cannot be reached."""

from http import HTTPStatus
from pathlib import Path

from modelgym_cli.errors import require


class UncachedFileError(OSError):
    """The Hub cannot be reached, and the cache holds neither the file nor a record that there is none."""


def hub_file(hub_id: str, name: str, revision: str | None) -> Path | None:
    """Return a file's path in the cache, downloading it if need be, or None if the repository has no such file."""
    hub = require("huggingface_hub", "data", "Fetching a processor")
    try:
        return Path(hub.hf_hub_download(hub_id, name, revision=revision))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.LocalEntryNotFoundError as error:
        # A mirror's 404 lacks the header by which the client knows a missing file.
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == HTTPStatus.NOT_FOUND:
            return None
        # The cache answers with a marker for a file that the Hub has said does not exist.
        if hub.try_to_load_from_cache(hub_id, name, revision=revision) is not None:
            return None
        raise UncachedFileError(str(error)) from error
