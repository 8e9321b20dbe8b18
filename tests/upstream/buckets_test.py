"""Paddle's grouping of gradients into buckets."""

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jaxdist import assign_group_by_size


def floats(*sizes):
    return [np.zeros(size // 4, np.float32) for size in sizes]


MIXED = [np.zeros((1, 50), np.float32), np.zeros((1, 25), np.float64)] * 3
SINGLES = [[0], [1], [2], [3], [4], [5]]


class UpstreamBucketsTest(parameterized.TestCase):
    @parameterized.parameters(
        (floats(400, 800, 400, 200), (), [400], None, [[0], [1], [2], [3]]),
        (floats(400, 400, 400, 400), (), [400, 800], None, [[0], [1, 2], [3]]),
        (MIXED, (), [400], None, [[0, 2], [1, 3], [4], [5]]),
        (MIXED, (), [200, 400], None, [[0], [1], [2, 4], [3, 5]]),
        (MIXED, (), [0], None, SINGLES),
        (MIXED, (), [10000], None, [[0, 2, 4], [1, 3, 5]]),
        (MIXED, (0, 5), [400], None, [[0], [1, 3], [2, 4], [5]]),
        (MIXED, (0, 5), [200, 400], None, SINGLES),
        (floats(200, 800, 400, 200), (), [400], [3, 0, 1, 2], [[3, 0], [1], [2]]),
        (floats(200, 200, 200, 8000), (3,), [300], [1, 0, 2, 3], [[1, 0], [3], [2]]),
    )
    def test_groups(self, tensors, sparse, limits, indices, expected):
        flags = [i in sparse for i in range(len(tensors))]
        self.assertEqual(assign_group_by_size(tensors, flags, limits, indices), expected)

    def test_sparse_flag_is_read_at_the_label(self):
        groups = assign_group_by_size(floats(4, 4, 4), [True, False, False], [99], [1, 2, 0])
        self.assertEqual(groups, [[0], [1, 2]])

    def test_open_buckets_follow_in_dtype_order(self):
        dtypes = ("bfloat16", "float64", "uint32", "int8", "float32")
        tensors = [jax.ShapeDtypeStruct((), jax.numpy.dtype(dtype)) for dtype in dtypes]
        groups = assign_group_by_size(tensors, [False] * 5, [99], range(5))
        self.assertEqual(groups, [[3], [4], [1], [0], [2]])

    def test_no_tensors_give_no_buckets(self):
        self.assertEqual(assign_group_by_size([], [], [400]), [])

    @parameterized.parameters(range(5))
    def test_buckets_partition_the_tensors_and_close_at_the_limit(self, seed):
        rng = np.random.default_rng(seed)
        tensors = [np.zeros(rng.integers(30), rng.choice(["f2", "f4", "f8"])) for _ in range(200)]
        groups = assign_group_by_size(tensors, [False] * 200, [150])
        self.assertCountEqual([i for group in groups for i in group], range(200))
        unfilled = []
        for group in groups:
            self.assertLen({tensors[i].dtype for i in group}, 1)
            self.assertLess(sum(tensors[i].nbytes for i in group[:-1]), 150)
            if sum(tensors[i].nbytes for i in group) < 150:
                unfilled.append(tensors[group[0]].dtype)
        self.assertLen(set(unfilled), len(unfilled))

    @parameterized.parameters(
        ([False], [4], None, ValueError, "1 flags for 2 tensors"),
        ([False] * 2, [], None, ValueError, "limits is empty"),
        ([False] * 2, [-1], None, ValueError, "at least 0"),
        ([False] * 2, [4.0], None, TypeError, "must be an int"),
        ([False] * 2, [4], [0, 0], ValueError, r"each of 0\.\.1 once"),
        ([False] * 2, [4], [0], ValueError, r"each of 0\.\.1 once"),
    )
    def test_bad_arguments(self, flags, limits, indices, error, message):
        with self.assertRaisesRegex(error, message):
            assign_group_by_size(floats(4, 4), flags, limits, indices)


if __name__ == "__main__":
    absltest.main()
