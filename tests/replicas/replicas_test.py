import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

from jaxdist import REPLICA_AXIS, Mirrored, PerReplica, Replicas, regroup, select_replica


class ReplicasTest(parameterized.TestCase):
    def assert_on_devices(self, value, replicas):
        self.assertEqual([v.devices() for v in value.values], [{d} for d in replicas.devices])

    def test_devices(self):
        self.assertEqual(Replicas().devices, tuple(jax.devices()))
        self.assertEqual(Replicas(3), Replicas(jax.devices()[:3]))
        chosen = Replicas(jax.devices()[:2:-1])
        self.assertEqual([d.id for d in chosen.devices], [7, 6, 5, 4, 3])
        self.assertEqual(dict(chosen.mesh.shape), {REPLICA_AXIS: 5})
        self.assertEqual(chosen.mesh.axis_types, (jax.sharding.AxisType.Auto,))

    def test_bad_devices(self):
        for devices, error, message in [
            (0, ValueError, "at least one"),
            (9, ValueError, r"from 8 cpu device.*initialize\(cpu_devices=9\)"),
            ([], ValueError, "no device"),
            (jax.devices()[:1] * 2, ValueError, "repeats a device"),
            ("cpu", TypeError, "a count or a list"),
            (2.0, TypeError, "a count or a list"),
        ]:
            with self.subTest(str(devices)), self.assertRaisesRegex(error, message):
                Replicas(devices)

    @parameterized.parameters(1, 3, 8)
    def test_mean_of_local_gradients_is_the_whole_gradient(self, count):
        replicas = Replicas(jax.devices()[::-1][:count])
        random = np.random.default_rng(count)
        x, w = random.normal(size=(24, 5)), random.normal(size=5)
        batch, weights = replicas.split({"x": x}), replicas.mirror({"w": w})
        grads = replicas.run(
            jax.grad(lambda p, b: jnp.mean((b["x"] @ p["w"]) ** 2)), weights, batch
        )

        self.assertIsInstance(weights["w"], Mirrored)
        for value in (batch["x"], weights["w"], grads["w"]):
            self.assert_on_devices(value, replicas)
        for replica, rows in enumerate(np.split(x, count)):
            expected = 2 * rows.T @ rows @ w / len(rows)
            np.testing.assert_allclose(select_replica(replica, grads)["w"], expected, atol=1e-5)
        mean = replicas.reduce("mean", grads)["w"]
        np.testing.assert_allclose(mean, 2 * x.T @ x @ w / 24, atol=1e-5)

    def test_run_takes_every_kind_of_argument(self):
        replicas = Replicas(2)

        def fn(own, variable, bare, number, mode, flag, key, empty):
            total = jax.lax.psum(own, REPLICA_AXIS) + variable + bare + number
            index = jax.lax.axis_index(REPLICA_AXIS)
            return {
                "total": total if mode == "sum" and flag else -total,
                "key": jax.random.fold_in(key, index),
                "empty": empty,
                "mode": mode,
                "nothing": None,
            }

        key = jax.random.key(0)
        own, variable, bare = regroup([1.0, 2.0]), replicas.variable(10.0), np.array([100.0, 200.0])
        result = replicas.run(fn, own, variable, bare, 1000, "sum", True, key, np.zeros((0, 3)))
        np.testing.assert_array_equal(result["total"].values, [[1113, 1213]] * 2)
        for replica, value in enumerate(result["key"].values):
            expected = jax.random.key_data(jax.random.fold_in(key, replica))
            np.testing.assert_array_equal(jax.random.key_data(value), expected)
        self.assertEqual([v.shape for v in result["empty"].values], [(0, 3)] * 2)
        self.assertEqual((result["mode"], result["nothing"]), ("sum", None))

    def test_run_compiles_once_and_leaves_arrays_in_place(self):
        replicas, traces = Replicas(4), []

        def scale(x, factor):
            traces.append(x.shape)
            return x * factor

        x = replicas.split(jnp.arange(8.0))
        for factor in (1, 2, 3):
            with jax.transfer_guard_device_to_device("disallow_explicit"):
                x = replicas.run(scale, x, factor)
        self.assertEqual(traces, [(2,)])
        np.testing.assert_array_equal(np.concatenate(x.values), 6 * np.arange(8))

    def test_works_under_another_mesh(self):
        replicas = Replicas(2)
        with jax.set_mesh(jax.make_mesh((8,), ("other",))):
            totals = replicas.run(jnp.sum, replicas.split(np.arange(4.0)))
            variable = replicas.variable(1.0).add(totals)
        self.assertEqual(float(variable.value), 7.0)

    @parameterized.parameters(
        ("sum", [1, 2], 3, np.int32),
        ("mean", [1, 2], 1.5, np.float32),
        ("sum", [True, True], 2, np.int32),
        ("mean", np.float16([60000, 60000]), 60000, np.float16),
    )
    def test_reduce(self, op, values, expected, dtype):
        result = Replicas(2).reduce(op, PerReplica(values))
        self.assertEqual((result.item(), result.dtype), (expected, dtype))

    def test_a_bare_value_counts_for_each_replica(self):
        one = np.float32(1.5)
        self.assertEqual(float(Replicas(3).reduce("sum", regroup([one] * 3))), 4.5)

    @parameterized.parameters(("sum", [5, 7]), ("mean", [3, 4]))
    def test_variable(self, aggregation, expected):
        replicas = Replicas(2)
        before = replicas.variable([1.0, 1.0], aggregation)
        after = before.add(PerReplica(np.float32([[1, 2], [3, 4]])))
        np.testing.assert_array_equal(after.values, [expected] * 2)
        np.testing.assert_array_equal(before.value, [1, 1])
        self.assert_on_devices(after, replicas)
        with self.assertRaises(dataclasses.FrozenInstanceError):
            before.value = after.value

    def test_errors_name_the_leaf(self):
        two, ones = Replicas(2), np.ones(4)
        for call, error, message in [
            (lambda: two.split({"x": ones[:3]}), ValueError, r"\['x'\] has 3 rows.*multiple of 2"),
            (lambda: two.split([ones, ones[:2]]), ValueError, r"\[1\] has 2 rows, but batch\[0\]"),
            (lambda: two.split({"n": 3}), ValueError, r"\['n'\] is no array of rows"),
            (lambda: two.run(abs, PerReplica([1, 2, 3])), ValueError, r"args\[0\] has 3 values"),
            (lambda: two.run(abs, PerReplica([ones, 1.0])), ValueError, r"\[4\] on replica 0 but"),
            (lambda: two.run(abs, PerReplica("ab")), TypeError, r"args\[0\] holds a str"),
            (lambda: two.reduce("max", 1.0), ValueError, "'sum' or 'mean'"),
            (lambda: two.variable(1.0, "max"), ValueError, "'sum' or 'mean'"),
            (lambda: two.variable(1.0).add(ones), ValueError, r"shape \(4,\) to a variable"),
            (lambda: two.variable(1, "mean").add(PerReplica([1, 2])), TypeError, "truncate"),
        ]:
            with self.subTest(message), self.assertRaisesRegex(error, message):
                call()
