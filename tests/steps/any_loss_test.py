"""Any loss gives what plain `jit` gives on one device."""

import functools

import jax
import numpy as np
import pytest
from absl.testing import absltest, parameterized

from tests import models
from tests.cluster import jobs
from tests.steps import catalog, catalog_worker


@functools.cache
def two_processes():
    return jobs.launch(catalog_worker.__file__, patience=600).succeeded()


class AnyLossTest(parameterized.TestCase):
    def check(self, name, replicas):
        found, view = catalog.by_jaxdist(name, replicas=replicas)
        models.assert_close(found, catalog.by_plain_jit(name))
        self.assertEqual(view, catalog.CASES[name].view)

    @parameterized.named_parameters((name, name) for name in catalog.CASES)
    def test_on_four_devices(self, name):
        self.check(name, 4)

    @parameterized.named_parameters((name, name) for name in catalog.CASES)
    @pytest.mark.contract
    def test_on_one_and_three_devices(self, name):
        self.check(name, 1)
        self.check(name, 3)

    @parameterized.named_parameters((name, name) for name in catalog.CASES)
    @pytest.mark.contract
    def test_on_two_processes(self, name):
        for rank in (0, 1):
            found = list(map(np.array, two_processes().reports(rank)[name]))
            models.assert_close(found, jax.tree.leaves(catalog.by_plain_jit(name)))


if __name__ == "__main__":
    absltest.main()
