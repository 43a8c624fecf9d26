"""Find the folder where jblend caches what it can work out again."""

import os
from pathlib import Path


def user_cache() -> Path:
    """Return the user's cache folder for jblend. It may not exist yet, and is safe to delete.

    For a user without a home it is a path where nothing can be read or written.
    """
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.devnull if folder.startswith("~") else folder) / "jblend"
