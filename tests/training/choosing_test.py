"""Which strategy given measures lead to."""

import optax
from absl.testing import absltest, parameterized

import jaxdist
from jaxdist.training import _choosing
from jaxdist.training._link import Link

WEIGHTS, STEP = 10**6, 0.1
LOOPBACK = Link(4e-3, 4e-9)


def choice(megabits, latency=1e-3, fits=lambda strategy: True, max_wait=0.1):
    link = Link(latency, 8e-6 / megabits)
    measures = _choosing.Measures(STEP, WEIGHTS, 4 * WEIGHTS, link, LOOPBACK)
    return _choosing.choose(measures, max_wait, fits)


class ChoosingTest(parameterized.TestCase):
    def test_the_most_exact_that_is_fast_enough(self):
        # 32 Mbit take 16 ms, 32 ms and 320 ms. Loopback takes 20 ms, and 11 ms more are allowed.
        self.assertEqual(choice(2000).strategy, jaxdist.GradAllReduce())
        self.assertEqual(choice(1000).strategy, jaxdist.GradAllReduce(wire_dtype="bfloat16"))
        self.assertTrue(choice(100).strategy.local)
        self.assertEqual(choice(100, max_wait=0.8).strategy, jaxdist.GradAllReduce())

    @parameterized.product(megabits=(1, 10, 100), latency=(1e-3, 0.2))
    def test_a_period_has_time_for_its_bytes(self, megabits, latency):
        strategy = choice(megabits, latency).strategy
        bits = {"int8": 8.25, "int4": 4.25}[strategy.wire_dtype.name]
        busy = WEIGHTS * bits / (1e6 * megabits) + strategy.fragments * latency
        self.assertLess(busy, strategy.period * STEP / 0.9)
        self.assertLess(busy / strategy.fragments, (strategy.delay + 0.12 * strategy.period) * STEP)

    def test_short_periods_have_no_outer_momentum(self):
        self.assertIsInstance(choice(10).strategy, jaxdist.LocalSGD)
        self.assertIsInstance(choice(0.1).strategy, jaxdist.DiLoCo)

    def test_a_distant_peer_lengthens_the_period_and_not_just_the_delay(self):
        strategy = choice(5, latency=0.1).strategy
        self.assertLessEqual(strategy.delay, strategy.period / 2)

    def test_the_choice_prints_as_python(self):
        strategy = choice(10).strategy
        self.assertEqual(eval(f"jaxdist.{strategy}"), strategy)

    def test_options_that_rule_local_steps_out(self):
        found = choice(10, fits=lambda strategy: not strategy.local)
        self.assertEqual(found.strategy, jaxdist.GradAllReduce(wire_dtype="bfloat16"))
        self.assertRegex(str(found), r"(?s)100 ms.*4.0 MB.*10.0 Mbit/s.*none that fits")

    def test_max_wait_is_a_share(self):
        with self.assertRaisesRegex(ValueError, "max_wait is 10.*from 0 to 1"):
            jaxdist.choose_strategy(lambda w, x, key: x, optax.sgd(1), 0.0, [1.0], max_wait=10)


if __name__ == "__main__":
    absltest.main()
