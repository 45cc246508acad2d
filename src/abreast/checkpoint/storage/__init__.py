"""The one way in which files are published, pruned and found again.

Whatever Abreast stores is written into a hidden draft, and becomes visible through its `commit`. Old
checkpoints go through `prune`. Readers go through `use_newest`, which verifies checksums and falls back.
A folder is a `Path`, or a `RemotePath` if it lies in a bucket or on another machine.
"""

from abreast.checkpoint.storage.buckets import Location, find_folder
from abreast.checkpoint.storage.choosing import use_newest
from abreast.checkpoint.storage.draft import Draft
from abreast.checkpoint.storage.drafts import (
    draft_in,
    draft_of,
    finish_commits,
    shared_draft,
    try_folder,
)
from abreast.checkpoint.storage.pruning import prune
from abreast.checkpoint.storage.remote import AnyPath, RemotePath
from abreast.checkpoint.storage.write_errors import Damaged, writing

__all__ = [
    "AnyPath",
    "Damaged",
    "Draft",
    "Location",
    "RemotePath",
    "draft_in",
    "draft_of",
    "find_folder",
    "finish_commits",
    "prune",
    "shared_draft",
    "try_folder",
    "use_newest",
    "writing",
]
