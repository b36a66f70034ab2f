"""Where tokens and compiled programs are kept, unless the user names another place."""

import os
from pathlib import Path


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ultrajax")
