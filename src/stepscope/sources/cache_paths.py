"""Where the cache keeps things."""

import hashlib
import os

SUFFIX = ".stepscope-cache"


def cache_folder() -> str:
    if folder := os.environ.get("STEPSCOPE_CACHE_DIR"):
        return os.path.expanduser(folder)
    import platformdirs

    return platformdirs.user_cache_dir("stepscope")


def entry_path(folder: str, identity: str) -> str:
    return os.path.join(folder, hashlib.sha256(os.fsencode(identity)).hexdigest()[:32] + SUFFIX)
