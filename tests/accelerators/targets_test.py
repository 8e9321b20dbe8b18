"""Target devices, and the reading of compiled programs. The answers are worked out by hand."""

import dataclasses
import os
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import absltest, parameterized
from jax.sharding import Mesh, PartitionSpec

import jaxdist
from jaxdist import targets
from jaxdist._compat import cuda, hlo
from tests.accelerators import planning

# An all-reduce of 90 MB travels during one product of 2e12 FLOPs, three times over.
PROGRAM = """HloModule step, is_scheduled=true

%product (a: bf16[10000,10000]) -> bf16[10000,10000] {
  %a = bf16[10000,10000]{1,0} parameter(0)
  ROOT %dot = bf16[10000,10000]{1,0} dot(%a, %a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}

%round (x: bf16[10000,10000], g: bf16[45000000]) -> bf16[45000000] {
  %x = bf16[10000,10000]{1,0} parameter(0)
  %g = bf16[45000000]{0} parameter(1)
  %start = bf16[45000000]{0} all-reduce-start(%g), replica_groups=GROUPS, to_apply=%add
  %y = bf16[10000,10000]{1,0} fusion(%x), kind=kCustom, calls=%product
  ROOT %done = bf16[45000000]{0} all-reduce-done(%start)
}

ENTRY %main (p: (s32[], bf16[45000000])) -> (s32[], bf16[45000000]) {
  %p = (s32[], bf16[45000000]{0}) parameter(0)
  ROOT %loop = (s32[], bf16[45000000]{0}) while(%p), condition=%goes_on, body=%round, \
backend_config={"known_trip_count":{"n":"3"}}
}
"""
PRODUCT_SECONDS = 2e12 / (0.66 * 989.4e12)


class ReadingTest(parameterized.TestCase):
    @parameterized.parameters(
        ("{{0,1},{2,3}}", (0, 1)),
        ("[2,4]<=[8]", (0, 1, 2, 3)),
        ("[4,2]<=[2,4]T(1,0)", (0, 4)),
        ("mesh['a'=2,'b'=4] {'a'}", (0, 4)),
        ("mesh['a'=2,'b'=4] {'a','b'}", tuple(range(8))),
        ("mesh['a'=8] {'a':(2)2}", (0, 2)),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", (0, 4)),
        ("{}", None),
    )
    def test_group(self, groups, expected):
        module = hlo.parse(PROGRAM.replace("GROUPS", groups))
        self.assertEqual(module.computations["round"]["start"].group, expected)

    @parameterized.named_parameters(
        ("hidden_by_nvlink", "[2,8]<=[16]", 2 * 7 / 8 * 90e6, PRODUCT_SECONDS),
        ("one_ring_on_the_network", "{}", 2 * 15 / 16 * 90e6, 2 * 15 / 16 * 90e6 / 45e9),
        ("eight_rings_share_it", "[8,2]<=[2,8]T(1,0)", 90e6, 8 * 90e6 / 45e9),
    )
    def test_replay(self, groups, sent, seconds):
        schedule = targets.Schedule.read(PROGRAM.replace("GROUPS", groups), 16)
        time = targets.estimate(
            schedule, targets.Machine(targets.CARDS["h100"], (0,) * 8 + (1,) * 8)
        )
        self.assertEqual((schedule.sent, schedule.flops), (3 * sent, {"bf16": 6e12}))
        np.testing.assert_allclose(time.computing, 3 * PRODUCT_SECONDS, rtol=0.01)
        np.testing.assert_allclose(time.step, 3 * seconds, rtol=0.01)
        self.assertIn("estimated", str(time))

    def test_unknown_text_is_refused(self):
        with self.assertRaisesRegex(ValueError, "not known"):
            hlo.parse("module @step {}")

    @parameterized.parameters(("a100", 312), ("h100", 989), ("h200", 989), ("b200", 2225))
    def test_peak_of_a_card(self, card, teraflops):
        self.assertEqual(round(targets.CARDS[card].flops / 1e12), teraflops)

    @parameterized.parameters(
        ({"card": "v5e"}, "TPUs are not covered"),
        ({"card": "h100", "hosts": 0}, "hosts is 0"),
        ({"card": "h100", "per_host": 2.0}, "per_host is 2.0"),
        ({"card": "h100", "hosts": 10**6}, "too many"),
        ({"card": "h100", "network": 0}, "network is 0"),
    )
    def test_bad_request(self, request, message):
        with self.assertRaisesRegex(ValueError, message):
            jaxdist.target_devices(**request)

    def test_missing_compiler_names_the_extra(self):
        with (
            mock.patch.object(cuda, "load_compiler", lambda: False),
            self.assertRaisesRegex(ImportError, r"jaxdist\[plan\]"),
        ):
            jaxdist.target_devices("h100", hosts=77)


@pytest.mark.planned
class CompilingTest(parameterized.TestCase):
    @parameterized.parameters(*targets.CARDS)
    def test_product_in_a_loop(self, card):
        devices = planning.devices(card, hosts=2, per_host=2)

        def chain(x, w):
            return jax.lax.scan(lambda x, _: (jax.lax.psum(x @ w, "d"), None), x, length=5)[0]

        mesh, whole = Mesh(np.array(devices), ("d",)), PartitionSpec()
        fn = jax.shard_map(chain, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        x, w = planning.spread(devices, (512, 256)), planning.spread(devices, (256, 256))
        schedule = planning.schedule_of(jax.jit(fn).lower(x, w).compile(), devices)
        self.assertEqual(schedule.flops, {"bf16": 5 * 2 * 512 * 256 * 256})
        self.assertEqual(schedule.sent, 5 * 2 * 3 / 4 * 512 * 256 * 2)
        expected = targets.Machine(targets.CARDS[card], (0, 0, 1, 1))
        self.assertEqual(
            dataclasses.astuple(targets.Machine.of(devices)), dataclasses.astuple(expected)
        )

    def test_convolution_and_its_gradients(self):
        devices = planning.devices(per_host=1)

        def loss(x, kernel):
            layout = ("NHWC", "HWIO", "NHWC")
            y = jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, layout)
            return jnp.sin(y).sum()

        x, kernel = (planning.spread(devices, s) for s in ((4, 16, 16, 32), (3, 3, 32, 64)))
        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(x, kernel).compile()
        forward = 2 * (4 * 8 * 8 * 64) * (3 * 3 * 32)
        self.assertEqual(planning.schedule_of(compiled, devices).flops, {"bf16": 3 * forward})

    def test_capacity_follows_jax(self):
        devices = planning.devices()
        self.assertAlmostEqual(targets.capacity(devices) / 2**30, 0.75 * 79.1, places=1)
        with mock.patch.dict(os.environ, XLA_PYTHON_CLIENT_MEM_FRACTION=".9"):
            self.assertAlmostEqual(targets.capacity(devices) / 2**30, 0.9 * 79.1, places=1)

    def test_quiet_without_a_card_and_the_cpu_still_works(self):
        planning.devices()
        script = (
            "import jax, jaxdist; jaxdist.target_devices('h100'); print(jax.numpy.ones(2).sum())"
        )
        env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
        done = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True
        )
        self.assertEqual((done.stdout, done.stderr), ("2.0\n", ""))


if __name__ == "__main__":
    absltest.main()
