"""Group keys and connected components. An owner is the index of the input that has a key."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

GROUP_KEY_DTYPE = np.dtype([("key", "<u8"), ("owner", "<i4")])
# The prefixes of user-specified links and of image album links. All other links are derived from filenames.
USER_LINK_PREFIX, ALBUM_LINK_PREFIX = "group ", "album "


def find_pairs_by_key(group_keys: np.ndarray) -> np.ndarray:
    """Return enough pairs of different owners to connect all owners with equal keys."""
    group_keys = group_keys[np.argsort(group_keys["key"], kind="stable")]
    pairs = np.c_[group_keys["owner"][:-1], group_keys["owner"][1:]]
    return pairs[(group_keys["key"][:-1] == group_keys["key"][1:]) & (pairs[:, 0] != pairs[:, 1])]


def label_components(owner_count: int, *pairs: np.ndarray) -> np.ndarray:
    """Return a group index for each of `owner_count` owners, such that each of `pairs` is within one group."""
    first, second = np.concatenate(pairs).T
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(owner_count, owner_count))
    return connected_components(graph, directed=False)[1]
