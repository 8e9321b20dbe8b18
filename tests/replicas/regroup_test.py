import collections
import random
import types

import flax
import jax
import numpy as np
from absl.testing import parameterized
from flax import nnx

from jaxdist import (
    Mirrored,
    PerReplica,
    Replicas,
    is_distributed_variable,
    regroup,
    select_replica,
    select_replica_mirrored,
)

Point = collections.namedtuple("Point", ["x", "y"])


class Stack(list):
    pass


@flax.struct.dataclass
class Layer:
    weight: object
    name: str = flax.struct.field(pytree_node=False, default="layer")


def random_tree(shape, leaf, depth=3):
    """Returns a tree whose structure `shape` decides and whose leaves `leaf` makes."""
    if depth == 0 or shape.random() < 0.2:
        return leaf()
    children = [random_tree(shape, leaf, depth - 1) for _ in range(shape.randrange(4))]
    keyed = dict(
        zip(shape.sample(["z", 1, None, (2, 3), "a"], len(children)), children, strict=True)
    )
    return shape.choice(
        [children, tuple(children), keyed, collections.OrderedDict(keyed), Layer(children)]
    )


class RegroupTest(parameterized.TestCase):
    def test_selecting_undoes_regrouping(self):
        for seed in range(200):
            draw = random.Random(-seed)
            trees = [
                random_tree(random.Random(seed), lambda d=draw: d.choice([None, "s", d.random()]))
                for _ in range(1 + seed % 4)
            ]
            grouped = regroup(trees, always_wrap=seed % 3 == 0)
            for replica, tree in enumerate(trees):
                self.assertEqual(repr(select_replica(replica, grouped)), repr(tree))

    def test_replica_zero_decides_order_and_class(self):
        result = regroup([{"b": 1, "a": 2}, collections.OrderedDict(a=4, b=3)])
        self.assertEqual(repr(result), "{'b': PerReplica((1, 3)), 'a': PerReplica((2, 4))}")
        self.assertIs(type(regroup([Point(0, 1), (2, 3)])), Point)
        self.assertIs(type(regroup([(0, 1), Point(2, 3)])), tuple)
        self.assertIs(type(regroup([Stack([1]), [2]])), list)
        self.assertIs(type(select_replica(0, Stack([PerReplica([1, 2])]))), Stack)

    def test_defaultdict_keeps_its_factory(self):
        result = regroup([collections.defaultdict(list, a=i) for i in range(2)])
        selected = select_replica(1, result)
        self.assertEqual((selected["a"], selected["new"]), (1, []))

    @parameterized.parameters(flax.core.FrozenDict, types.MappingProxyType, nnx.State)
    def test_enters_mappings(self, cls):
        result = regroup([cls({"w": 1}), cls({"w": 2})])
        self.assertIs(type(result), cls)
        self.assertEqual(result["w"].values, (1, 2))

    def test_enters_modules(self):
        layers = [nnx.Linear(2, 3, rngs=nnx.Rngs(seed)) for seed in range(2)]
        selected = select_replica(1, regroup([nnx.state(layer) for layer in layers]))
        self.assertIs(selected["kernel"].get_value(), layers[1].kernel.get_value())

    @parameterized.parameters((None, 1), ({1}, {1}), (collections.deque([1]), "text"))
    def test_leaves(self, first, second):
        self.assertEqual(regroup([first, second]).values, (first, second))

    def test_wrapping(self):
        self.assertIsNone(regroup([None, None]))
        self.assertEqual(regroup([None, None], always_wrap=True).values, (None, None))
        self.assertEqual(regroup([{"n": 1, "e": []}, {"n": 2, "e": []}], sum), {"n": 3, "e": []})
        self.assertNotIsInstance(Mirrored([1]), PerReplica)
        self.assertLen(jax.tree.leaves([PerReplica([1, 2]), Mirrored([3, 3])]), 2)

    @parameterized.parameters(
        ([1], [1, 2], "a list of length 1 and replica 2 has a list of length 2"),
        ([1], (1,), "a list of length 1 and replica 2 has a tuple"),
        ({"a": 1}, {"b": 1}, r"keys \['a'\] and replica 2 has a dict with keys \['b'\]"),
        (1, [1], r"a leaf \(int\) and replica 2 has a list"),
        ([1], None, r"replica 2 has a leaf \(NoneType\)"),
        (Layer(1, "up"), Layer(1, "down"), "'up'.* replica 2 has .*'down'"),
    )
    def test_mismatch_names_path_and_replica(self, first, other, message):
        with self.assertRaisesRegex(ValueError, rf"tree\['k'\]\[0\]: replica 0 has .*{message}"):
            regroup([{"k": [first]}, {"k": [first]}, {"k": [other]}])

    def test_no_replicas(self):
        with self.assertRaisesRegex(ValueError, "one tree for each replica"):
            regroup([])

    def test_selecting(self):
        inner = PerReplica([1, 2])
        self.assertIs(select_replica(-1, PerReplica([0, inner])), inner)
        with self.assertRaisesRegex(IndexError, r"no replica 2: tree\['x'\] has 2"):
            select_replica(2, {"x": inner})
        with self.assertRaisesRegex(TypeError, r"tree\[1\] is a PerReplica"):
            select_replica_mirrored(0, [Mirrored([1, 1]), inner])

    def test_variables(self):
        replicas = Replicas(2)
        v = replicas.variable(np.ones(3))
        twin = replicas.variable(v.value)
        self.assertIs(regroup([{"v": part} for part in v.values], always_wrap=True)["v"], v)
        self.assertIs(regroup(twin.values), twin)
        self.assertIs(regroup([v, v], always_wrap=True), v)
        self.assertIs(select_replica_mirrored(1, [v])[0], v)
        self.assertTrue(is_distributed_variable(regroup(v.add(1.0).values)))
        self.assertFalse(is_distributed_variable(v.values[0]))
        self.assertFalse(is_distributed_variable(Mirrored(v.values)))
        with self.assertRaisesRegex(ValueError, "`values` of one variable"):
            regroup([v.values[0], twin.values[1]])
