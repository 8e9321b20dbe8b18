"""Random mixes of options, models, optimizers, meshes and batch sizes equal plain `jit`."""

import pytest
from absl.testing import absltest, parameterized

from tests.steps import drawn


@pytest.mark.contract
class DrawnTest(parameterized.TestCase):
    @parameterized.parameters(range(12))
    def test_equals_jit_across_a_checkpoint(self, seed):
        drawn.check(seed)


if __name__ == "__main__":
    absltest.main()
