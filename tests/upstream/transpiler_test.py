"""What Paddle's tests of the collective transpilers and of run_cmd require."""

import jax
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import jaxdist
from jaxdist import fleet
from jaxdist.fleet import TrainProgram, collective
from tests import models
from tests.fleet import worker, workers

ENDPOINT = "127.0.0.1:6174"
TWO = [ENDPOINT, "127.0.0.1:6175"]
MAIN = TrainProgram(models.mlp_losses, optax.adam(0.01))


def front_end(collective_mode, mode="collective"):
    config = fleet.DistributeTranspilerConfig()
    config.mode, config.collective_mode = mode, collective_mode
    return fleet.DistributeTranspiler(config=config)


def alone(program, startup_program, mode="single_process_multi_thread"):
    return front_end(mode).transpile(
        trainer_id=0, startup_program=startup_program, trainers=ENDPOINT, program=program
    )


class OneProcessTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        workers.isolate(self)

    @parameterized.parameters(
        (TrainProgram(), TrainProgram()), (TrainProgram(), dict), (None, None)
    )
    def test_single_process_mode_takes_empty_programs(self, main, startup):
        trainer, state = alone(main, startup)
        self.assertEqual(trainer.model(state), {})
        state, metrics = trainer.step(state, np.ones(3))
        self.assertEqual((state.step, float(metrics["loss"])), (1, 0))

    def test_single_process_mode_trains_on_every_device(self):
        trainer, state = alone(MAIN, models.mlp)
        self.assertEqual(trainer.replicas.size, jax.device_count())
        batches = models.mlp_batches(16, 16, 11)
        for batch in batches:
            state, _ = trainer.step(state, batch)
        expected, _ = models.on_one_device(MAIN.optimizer, models.mlp(), batches)
        models.assert_close(trainer.model(state), expected)

    @parameterized.parameters("grad_allreduce", "local_sgd")
    def test_other_modes_refuse_one_endpoint(self, mode):
        with self.assertRaisesRegex(ValueError, "more than one endpoint.*single_process"):
            alone(TrainProgram(), TrainProgram(), mode)

    @parameterized.parameters(collective.GradAllReduce, collective.LocalSGD)
    def test_transpiler_without_rings_is_made_and_then_refuses_one_endpoint(self, kind):
        transpiler = kind(0)
        with self.assertRaisesRegex(ValueError, f"{kind.__name__} needs more than one endpoint"):
            transpiler.transpile(
                startup_program=TrainProgram(),
                main_program=TrainProgram(),
                rank=1,
                endpoints=ENDPOINT,
                current_endpoint=ENDPOINT,
                wait_port="6174",
            )

    @parameterized.parameters(
        (-1, TWO, ENDPOINT, "rank is -1.*from 0 to 1"),
        (2, ", ".join(TWO), TWO[1], "rank is 2.*from 0 to 1"),
        (0, TWO, "127.0.0.1:1", "current_endpoint '127.0.0.1:1' is not among"),
        (0, f"{ENDPOINT},", ENDPOINT, "more than one endpoint"),
        (0, 2, ENDPOINT, "trainers must be a list of HOST:PORT"),
        (0, ["node0", "node1"], "node0", "'node0' is not HOST:PORT"),
    )
    def test_bad_place(self, rank, trainers, current, message):
        with self.assertRaisesRegex(ValueError, message):
            front_end("grad_allreduce").transpile(
                rank, MAIN, trainers=trainers, startup_program=models.mlp, current_endpoint=current
            )

    def test_single_process_mode_checks_the_rank_too(self):
        with self.assertRaisesRegex(ValueError, "rank is 1.*from 0 to 0"):
            collective.SingleProcessMultiThread().transpile(None, None, 1, ENDPOINT, ENDPOINT, True)

    @parameterized.parameters(
        ("collective", "ring", "is 'ring'. Choose one of.*local_sgd"),
        ("collective", None, "is None. Choose one of"),
        ("pserver", "local_sgd", "only 'collective'.*shard_optimizer"),
    )
    def test_unknown_mode(self, mode, collective_mode, message):
        with self.assertRaisesRegex(ValueError, message):
            front_end(collective_mode, mode).transpile(0, trainers=TWO)

    def test_bad_programs(self):
        with self.assertRaisesRegex(ValueError, "both a loss_fn and an optimizer"):
            TrainProgram(models.mlp_losses)
        with self.assertRaisesRegex(TypeError, r"Pass TrainProgram\(loss_fn, optimizer\)"):
            alone(models.mlp_losses, models.mlp)
        with self.assertRaisesRegex(ValueError, "startup program is empty"):
            alone(MAIN, None)
        with self.assertRaisesRegex(ValueError, "main program is empty"):
            alone(TrainProgram(), models.mlp)
        for model in (models.mlp(), nnx.Linear(1, 1, rngs=nnx.Rngs(0)), MAIN):
            with self.assertRaisesRegex(TypeError, "a function that builds the model"):
                alone(MAIN, model)

    def test_returns_an_ordinary_trainer_for_an_nnx_module(self):
        main = TrainProgram(lambda model, x, key: model(x), optax.sgd(1.0))
        trainer, state = alone(main, lambda: nnx.Linear(2, 1, rngs=nnx.Rngs(0)))
        state = jaxdist.fit(trainer, state, [np.ones((8, 2))] * 2, progress=False)
        np.testing.assert_allclose(trainer.model(state).bias[...], [-2], rtol=1e-6)


def expected_history(mode):
    """Both ranks in NumPy: from rank 0's weights, each with its own momentum."""
    w, momentum, history = worker.weights(0).astype(float), np.zeros((2, 3)), []
    for step in range(worker.STEPS):
        batches = [worker.rows(rank, step) for rank in range(2)]
        grads = np.array([2 * b["x"].T @ (b["x"] @ w - b["y"]) / len(b["y"]) for b in batches])
        if mode == "grad_allreduce":
            grads = grads.mean(axis=0)
        momentum = worker.MOMENTUM * momentum + np.clip(grads, -worker.CLIP, worker.CLIP)
        w = (w - worker.RATE * momentum).mean(axis=0)
        history.append(w)
    return np.array(history)


class TwoProcessesTest(parameterized.TestCase):
    @parameterized.parameters("grad_allreduce", "local_sgd")
    def test_weights_after_every_step(self, mode):
        first, second = (ending.reports() for ending in workers.run_two(mode))
        self.assertEqual((first["place"], second["place"]), ([0, 2], [1, 2]))
        self.assertEqual(first["history"], second["history"])
        np.testing.assert_allclose(first["history"], expected_history(mode), atol=1e-5)

    def test_the_oracle_tells_the_modes_apart(self):
        gap = expected_history("grad_allreduce") - expected_history("local_sgd")
        self.assertGreater(abs(gap).max(), 0.05)


class RunCmdTest(parameterized.TestCase):
    @parameterized.parameters(((),), ((-1, -1),))
    def test_last_line_is_the_status(self, settings):
        self.assertEqual(fleet.run_cmd("ls; echo $?", *settings).splitlines()[-1], "0")


if __name__ == "__main__":
    absltest.main()
