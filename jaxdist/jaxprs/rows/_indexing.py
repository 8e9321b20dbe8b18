"""The rules of gathers, scatters and the indices that they take."""

from collections.abc import Sequence

from jaxdist.jaxprs.rows._operation import Operation
from jaxdist.jaxprs.rows._tags import (
    SAME,
    ZERO,
    Never,
    RowIndex,
    Rows,
    Same,
    Tag,
    Total,
    common_inner,
    require,
)


def whole_row_axis(op: Operation, rows: Sequence[Rows | None]) -> int | None:
    """The rule of a dynamic slice, or of its update, that leaves no row out."""
    array, *others = rows
    part = op.result_shape() if op.name == "dynamic_slice" else op.shape(1)
    require(array and part[array.axis] == op.shape()[array.axis])
    require(op.name == "dynamic_slice" or others[0])
    return common_inner(*(tag.inner for tag in rows if tag))


def without_idle_start(op: Operation, tags: Sequence[Tag]) -> list[Tag]:
    """Forgets where a dynamic slice starts among the rows: it takes them all, or is refused."""
    tags = list(tags)
    if op.name in ("dynamic_slice", "dynamic_update_slice") and isinstance(tags[0], Rows):
        tags[len(tags) - len(op.shape()) + tags[0].axis] = SAME
    return tags


def position(op: Operation, tags: Sequence[Tag]) -> Tag | None:
    """Follows `arange(len(x))` through the steps by which JAX makes it an index."""
    match op.name, tags:
        case "iota", [] if op.result_grows() == [op.params["dimension"]]:
            return RowIndex(op.rows(None).axis)
        case "lt", [RowIndex(column=None), Same(zero=True)]:
            return Never()
        case "select_n", [Never(), chosen, _]:
            return chosen
        case "convert_element_type", [RowIndex()] if op.params["new_dtype"].itemsize >= 4:
            return tags[0]
        case "broadcast_in_dim" | "reshape", [RowIndex(column=None) as tag]:
            axis = op.rows(None).axis
            shape, result = op.shape(), op.result_shape()
            same_order = [n for n in shape if n != 1] == [n for n in result if n != 1]
            if result[axis] == shape[tag.axis] and (op.name != "reshape" or same_order):
                return RowIndex(axis)
        case "concatenate", _ if op.params["dimension"] == len(op.shape()) - 1:
            counting = [i for i, tag in enumerate(tags) if not isinstance(tag, Rows)]
            if len(counting) == 1 and tags[counting[0]] == RowIndex(op.result_grows()[0]):
                inner = common_inner(*(tag.inner for tag in tags if isinstance(tag, Rows)))
                column = sum(op.shape(i)[-1] for i in range(counting[0]))
                require(op.shape(counting[0])[-1] == 1)
                return RowIndex(op.rows(None).axis, column, inner)
    return None


def lookup(op: Operation, tags: Sequence[Tag]) -> Tag:
    """The rule of a gather or scatter: each row reads or writes its own part of the array."""
    array, indices, *updates = tags
    numbers = op.params["dimension_numbers"]
    if updates:
        indexed, paired = (
            numbers.scatter_dims_to_operand_dims,
            numbers.scatter_indices_batching_dims,
        )
        window, dropped = numbers.update_window_dims, numbers.inserted_window_dims
    else:
        indexed, paired = numbers.start_index_map, numbers.start_indices_batching_dims
        window, dropped = numbers.offset_dims, numbers.collapsed_slice_dims
    parts = op.shape(2) if updates else op.result_shape()
    grows = op.grows(2) if updates else op.result_grows()
    require(len(grows) == 1)
    if isinstance(indices, Rows | RowIndex):  # One part for each index, and not a growing window.
        listed = [axis for axis in range(len(parts)) if axis not in window]
        require(indices.axis < len(listed) and listed[indices.axis] == grows[0])
    inner = common_inner(*(tag.inner for tag in tags if isinstance(tag, Rows | RowIndex)))

    match array, indices:
        case Same(), Rows() if not updates:  # A table.
            pass
        case Same(), Rows() if op.name == "scatter-add" and array == ZERO:  # A histogram.
            return Total(op.growth(2), op.cause("sums over the rows"))
        case Rows(), RowIndex():
            require(indices.column is not None or op.shape(1)[-1] == 1)
            require(indexed[indices.column or 0] == array.axis and array.axis in dropped)
            require(op.shape(1)[indices.axis] == op.shape()[array.axis])
        case Rows(), Rows():
            pairs = zip(numbers.operand_batching_dims, paired, strict=True)
            require((array.axis, indices.axis) in pairs)
        case Rows(), Same():
            gone = (*dropped, *numbers.operand_batching_dims)
            kept = [axis for axis in range(len(op.shape())) if axis not in gone]
            require(array.axis in kept and array.axis not in indexed)
            require(window[kept.index(array.axis)] == grows[0])
            require(parts[grows[0]] == op.shape()[array.axis])
        case _:
            require(False)
    return op.rows(inner)
