"""Models from the Hugging Face hub, for the tests that carry the `hub` marker."""

import functools
from pathlib import Path

import pytest
from huggingface_hub import constants, model_info, snapshot_download, try_to_load_from_cache


def fetch(repo, *names):
    """The folder that holds the files `names` of `repo`. Skips the test if they cannot be had."""
    found = _folder_or_reason(repo, names)
    if isinstance(found, str):
        pytest.skip(found)
    return found


@functools.cache
def _folder_or_reason(repo, names):
    cached = [try_to_load_from_cache(repo, name) for name in names]
    if all(isinstance(path, str) for path in cached):
        return Path(cached[0]).parents[names[0].count("/")]
    try:
        # The download would wait for ever on a hub that takes the connection and says nothing.
        model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        folder = Path(snapshot_download(repo, allow_patterns=list(names)))
    except Exception as error:
        return f"cannot fetch {repo} from the Hugging Face hub: {type(error).__name__}"
    missing = [name for name in names if not (folder / name).is_file()]
    return f"cannot fetch {missing} of {repo} from the Hugging Face hub" if missing else folder
