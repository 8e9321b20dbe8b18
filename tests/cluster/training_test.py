"""Training across processes and hosts gives what one process gives."""

import functools
import itertools
import tempfile

import jax
import numpy as np
import optax
import pytest
from absl.testing import absltest, parameterized

import jaxdist
from tests.cluster import jobs
from tests.cluster.scripts import problem, same_script, strategies

SAME_SCRIPT = jobs.SCRIPTS / "same_script.py"


def joined(batches):
    return jax.tree.map(lambda *parts: np.concatenate(parts), *filter(None, batches))


@functools.cache
def on_one_device(streams):
    """Returns what `same_script` must report, from optax alone."""
    loss_and_grads = jax.jit(jax.value_and_grad(lambda m, rows: problem.losses(m, rows).mean()))
    model = problem.weights()
    state = same_script.OPTIMIZER.init(model)

    def train(batches):
        nonlocal model, state
        for rows in batches:
            loss, grads = loss_and_grads(model, rows)
            updates, state = same_script.OPTIMIZER.update(grads, state)
            model = optax.apply_updates(model, updates)
        return loss

    expected = {"loss": train(same_script.BATCHES), "weights": problem.flat(model)}
    test = joined(same_script.TEST_BATCHES)
    scores, clicked = np.asarray(problem.logits(model, test)), test["clicked"] == 1
    order = np.sign(scores[clicked][:, None] - scores[~clicked])
    expected["scores"] = [problem.losses(model, test).mean(), (order.mean() + 1) / 2]
    train(map(joined, itertools.zip_longest(*list(same_script.STREAMS.values())[:streams])))
    return expected | {"streamed": problem.flat(model)}


@pytest.mark.contract
class SameWeightsTest(parameterized.TestCase):
    def assert_as_on_one_device(self, ranks):
        found, expected = ranks[0], on_one_device(streams=min(len(ranks), 2))
        self.assertEqual(ranks, [found] * len(ranks))
        self.assertEqual((found["replicas"], found["steps"]), (4, 10))
        found = found | {"scores": [found["scores"]["loss"], found["scores"]["auc"]]}
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, atol=1e-5, err_msg=name)

    @parameterized.parameters((1, 4), (4, 1))
    def test_processes_by_devices(self, processes, devices):
        ending = jobs.launch(SAME_SCRIPT, devices, nproc=processes).succeeded()
        self.assert_as_on_one_device([ending.reports(rank) for rank in range(processes)])

    def test_two_by_two_whose_checkpoint_restores_on_three_devices(self):
        folder = self.create_tempdir().full_path
        ending = jobs.launch(SAME_SCRIPT, 2, folder).succeeded()
        self.assert_as_on_one_device([ending.reports(rank) for rank in range(2)])
        trainer = jaxdist.DataParallel(problem.losses, same_script.OPTIMIZER, replicas=3)
        state = jaxdist.Checkpoints(folder).restore(trainer.init(problem.weights(seed=5)))
        self.assertEqual(problem.flat(trainer.model(state)), ending.reports(0)["weights"])

    def test_two_hosts_of_which_one_names_its_interface(self):
        command = functools.partial(
            jobs.command, SAME_SCRIPT, 2, nproc=1, nnodes=2, coordinator="10.77.0.1:29400"
        )
        with (
            jobs.hosts(2) as (host0, host1),
            jobs.Job([*host0, *command(node_rank=0)]) as first,
            jobs.Job([*host1, *command(node_rank=1, interface="wire")]) as second,
        ):
            self.assert_as_on_one_device(
                [j.finish().succeeded().reports() for j in (first, second)]
            )


class StrategiesTest(parameterized.TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        with tempfile.TemporaryDirectory() as folder:
            cls.ending = jobs.launch(jobs.SCRIPTS / "strategies.py", folder).succeeded()

    @parameterized.parameters(*strategies.CASES)
    def test_equals_one_process_and_resumes_exactly(self, case):
        found = self.ending.reports(0)[case]
        self.assertEqual(self.ending.reports(1)[case], found)
        self.assertEqual(found["from"], strategies.SAVED_STEP)
        self.assertEqual(found["resumed"], found["unbroken"])
        trainer = strategies.make_trainer(case)
        expected = strategies.finish(trainer, trainer.init(problem.weights()))
        np.testing.assert_allclose(found["unbroken"], expected, atol=1e-5)


if __name__ == "__main__":
    absltest.main()
