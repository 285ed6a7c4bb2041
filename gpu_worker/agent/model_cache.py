"""Lists the models that this host holds, for `--model`."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from platformdirs import user_cache_path

from vramq.broker.text import printable

_MOST_MODELS = 1000


def held(configured: Iterable[str]) -> list[str]:
    """Returns the configured models and those in the Hugging Face cache of the worker's account."""
    names = {name.strip() for name in configured}
    with contextlib.suppress(OSError):
        for folder in _cache().glob("models--*"):
            if any(map(_is_complete, folder.glob("snapshots/*"))):
                names.add(printable(folder.name.removeprefix("models--").replace("--", "/")))
    return sorted(filter(None, names))[:_MOST_MODELS]


def _is_complete(snapshot: Path) -> bool:
    """Tells whether a revision's download has ended. Its files arrive one by one."""
    model = snapshot.parents[1]
    listing = model / "trees" / f"{snapshot.name}.json"
    try:
        if listing.exists():
            files = json.loads(listing.read_bytes())["files"]
            return bool(files) and all((snapshot / name).exists() for name in files)
        # Only some downloads leave a listing. Of the others, a file under way is the only sign.
        return any(snapshot.iterdir()) and not any(model.glob("blobs/*.incomplete"))
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _cache() -> Path:
    """Returns the folder that Hugging Face's library would use."""
    home = Path(os.environ.get("HF_HOME") or user_cache_path("huggingface"))
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(os.path.expandvars(os.path.expanduser(named or home / "hub")))
