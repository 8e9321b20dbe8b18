"""What TensorFlow's tests require of regroup, the selectors and is_distributed_variable."""

import collections
from collections import abc

import wrapt
from absl.testing import parameterized

from jaxdist import (
    Mirrored,
    PerReplica,
    Replicas,
    is_distributed_variable,
    regroup,
    select_replica,
    select_replica_mirrored,
)


def nested(d):
    return (f"a{d}", [f"b{d}", {"c": f"d{d}", "e": f"f{d}"}, f"g{d}"], f"h{d}")


class DictSubclass(dict):
    pass


class CustomMapping(abc.Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class RegroupTest(parameterized.TestCase):
    def assert_wraps(self, value, expected, cls=PerReplica):
        self.assertIs(type(value), cls)
        self.assertEqual(value.values, expected)

    def assert_nested(self, result, cls):
        self.assertIs(type(result), tuple)
        a, middle, h = result
        self.assertIs(type(middle), list)
        b, inner, g = middle
        self.assertIs(type(inner), dict)
        self.assertEqual(list(inner), ["c", "e"])
        for leaf, letter in zip((a, b, inner["c"], inner["e"], g, h), "abdfgh", strict=True):
            self.assert_wraps(leaf, (f"{letter}1", f"{letter}2"), cls)

    def test_nested(self):
        result = regroup((nested("1"), nested("2")))
        self.assert_nested(result, PerReplica)
        for replica, d in enumerate("12"):
            self.assertEqual(select_replica(replica, result), nested(d))
            with self.assertRaises(TypeError):
                select_replica_mirrored(replica, result)

    def test_nested_mirrored(self):
        result = regroup((nested("1"), nested("2")), Mirrored)
        self.assert_nested(result, Mirrored)
        for replica, d in enumerate("12"):
            self.assertEqual(select_replica(replica, result), nested(d))
            self.assertEqual(select_replica_mirrored(replica, result), nested(d))

    @parameterized.parameters(DictSubclass, CustomMapping)
    def test_keeps_the_mapping_class(self, cls):
        result = regroup((cls({"a": "a1", "b": "b1"}), cls({"a": "a2", "b": "b2"})))
        self.assertIs(type(result), cls)
        self.assert_wraps(result["a"], ("a1", "a2"))
        self.assert_wraps(result["b"], ("b1", "b2"))

    def test_list_of_tuples(self):
        result = regroup([("1", "2"), ("3", "4")])
        self.assertIs(type(result), tuple)
        self.assertLen(result, 2)
        self.assert_wraps(result[0], ("1", "3"))
        self.assert_wraps(result[1], ("2", "4"))

    def test_one_object_stays_bare(self):
        shared = object()
        result = regroup((("a", shared), ("b", shared)))
        self.assert_wraps(result[0], ("a", "b"))
        self.assertIs(result[1], shared)
        for replica, letter in enumerate("ab"):
            self.assertEqual(select_replica(replica, result), (letter, shared))
            self.assertIs(select_replica(replica, result)[1], shared)

    def test_one_replica(self):
        result = regroup((nested("1"),))
        self.assertEqual(result, nested("1"))
        self.assertEqual(select_replica(0, result), nested("1"))

    def test_proxied_namedtuples(self):
        point = collections.namedtuple("Point", ["x", "y"])
        result = regroup([wrapt.ObjectProxy(point(0, 2)), wrapt.ObjectProxy(point(1, 3))])
        self.assert_wraps(result.x, (0, 1))
        self.assert_wraps(result.y, (2, 3))

    @parameterized.parameters(1, 2)
    def test_mirrored_variable(self, devices):
        v = Replicas(devices).variable(1.0, aggregation="sum")
        self.assertTrue(is_distributed_variable(v))
        self.assertTrue(is_distributed_variable(regroup(v.values)))
        self.assertIs(regroup(v.values), v)
