"""Plans which arrays travel together."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.sync import _settings

DEFAULT_LIMIT = 25 * 2**20

# The order in which Paddle lists the buckets that never filled up. Other types come last.
_DTYPE_ORDER = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float32", "float64", "complex64", "complex128", "float16", "bfloat16"),
)


def nbytes(tensor: Any) -> int:
    return math.prod(tensor.shape) * jnp.dtype(tensor.dtype).itemsize


def _dtype_rank(dtype: np.dtype) -> int:
    return _DTYPE_ORDER.index(dtype.name) if dtype.name in _DTYPE_ORDER else len(_DTYPE_ORDER)


def assign_group_by_size(
    tensors: Sequence[Any],
    is_sparse: Sequence[bool],
    limits: int | Sequence[int] = DEFAULT_LIMIT,
    tensor_indices: Sequence[int] | None = None,
) -> list[list[int]]:
    """Groups tensors of one dtype into buckets, as Paddle does.

    Args:
        tensors: Anything with a `shape` and a `dtype`, in the order in which to visit them.
        is_sparse: For each label, whether that tensor gets a bucket of its own.
        limits: Sizes in bytes. A bucket closes once it has reached its limit, so it may exceed
            it. Each dtype takes the limits in turn and stays on the last. By default 25 MiB.
        tensor_indices: A permutation that labels the tensors; by default their positions.

    Returns:
        Lists of labels: in the order in which they closed if `tensor_indices` is given, and
        otherwise sorted by first member.

    Examples:
        >>> tensors = [np.zeros(100, np.float32)] * 4
        >>> assign_group_by_size(tensors, [False] * 4, [400, 800])
        [[0], [1, 2], [3]]
    """
    limits = _settings.byte_limits("limits", limits)
    if len(is_sparse) != len(tensors):
        raise ValueError(
            f"is_sparse has {len(is_sparse)} flags for {len(tensors)} tensors. Give one for each."
        )
    given = [] if tensor_indices is None else [int(index) for index in tensor_indices]
    if given and (len(given) != len(tensors) or set(given) != set(range(len(tensors)))):
        raise ValueError(
            f"tensor_indices must hold each of 0..{len(tensors) - 1} once, but is {given}."
        )

    closed: list[list[int]] = []
    members: dict[np.dtype, list[int]] = collections.defaultdict(list)
    filled: collections.Counter[np.dtype] = collections.Counter()
    cursor: collections.Counter[np.dtype] = collections.Counter()
    for label, tensor in zip(given or range(len(tensors)), tensors, strict=True):
        if is_sparse[label]:
            closed.append([label])
            continue
        dtype = jnp.dtype(tensor.dtype)
        members[dtype].append(label)
        filled[dtype] += nbytes(tensor)
        if filled[dtype] >= limits[min(cursor[dtype], len(limits) - 1)]:
            closed.append(members.pop(dtype))
            filled[dtype] = 0
            cursor[dtype] += 1
    closed += [members[dtype] for dtype in sorted(members, key=_dtype_rank)]
    return closed if given else sorted(closed, key=lambda bucket: bucket[0])
