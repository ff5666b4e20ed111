"""TEMPORARY"""

from hchunk.model.storage.folder import Origin as Origin
from hchunk.model.storage.private_paths import HIDDEN as HIDDEN, beside as beside, without_paths as without_paths
