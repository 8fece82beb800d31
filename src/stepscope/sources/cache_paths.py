"""Where the cache keeps things."""

import hashlib
import os

SUFFIX = ".stepscope-cache"
_DIGITS = 32
SAMPLE_BYTES = 256 << 10  # of each end of a file, to tell whether it has changed


def cache_folder() -> str:
    if folder := os.environ.get("STEPSCOPE_CACHE_DIR"):
        return os.path.expanduser(folder)
    import platformdirs

    return platformdirs.user_cache_dir("stepscope")


def is_entry(path: str) -> bool:
    return path.endswith(SUFFIX) and len(os.path.basename(path)) == _DIGITS + len(SUFFIX)


def entry_path(folder: str, identity: str) -> str:
    return os.path.join(folder, hashlib.sha256(os.fsencode(identity)).hexdigest()[:_DIGITS] + SUFFIX)
