"""Fine-tunes a pretrained GPT-2 on a text file with LoRA adapters, and exports the result.

    pip install huggingface_hub 'tokenizers>=1'
    python examples/lora.py --text=book.txt --workdir=tuned
    jaxdist launch --nproc=2 examples/lora.py --text=book.txt --workdir=tuned --shard_weights

It downloads distilbert/distilgpt2 (350 MB, Apache-2.0). Every tenth paragraph is held out, and
training stops once their loss no longer falls. The same command continues a run that was stopped.
The best weights go to `WORKDIR/model`, a bundle with the `prefill` and `decode` of `gpt2.py`.
"""

import json
import math
import pathlib
import re

import gpt2
import jax
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx

import jaxdist

FLAGS = flags.FLAGS
Batch = dict[str, np.ndarray]


def with_adapters(model: gpt2.Gpt2, rank: int) -> gpt2.Gpt2:
    """Puts an adapter beside each attention layer's input projection."""
    rngs, width = nnx.Rngs(0), model.width
    for block in model.h:
        base = block.attn.c_attn
        block.attn.c_attn = nnx.LoRA(width, rank, 3 * width, base_module=base, rngs=rngs)
    return model


def loss_fn(model: gpt2.Gpt2, batch: Batch, key: jax.Array) -> jaxdist.Loss:
    logits = model(batch["tokens"][:, :-1])["logits"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["tokens"][:, 1:])
    return jaxdist.Loss(losses, weights=batch["is_real"][:, 1:])


def in_rows(paragraphs: list[list[int]], context: int) -> Batch:
    """Cuts paragraphs into rows of `context` tokens and their successor, and pads short rows."""
    rows = [p[i : i + context + 1] for p in paragraphs for i in range(0, len(p) - 1, context)]
    tokens = np.array([row + [-1] * (context + 1 - len(row)) for row in rows])
    return {"tokens": np.maximum(tokens, 0), "is_real": tokens >= 0}


def in_batches(rows: Batch, seed: int) -> list[Batch]:
    order = np.random.default_rng(seed).permutation(len(rows["tokens"]))
    cuts = range(FLAGS.batch_size, len(order), FLAGS.batch_size)
    return [{name: array[part] for name, array in rows.items()} for part in np.split(order, cuts)]


def fine_tune(model: gpt2.Gpt2, paragraphs: list[list[int]]) -> gpt2.Gpt2:
    """Returns the model that does best on the held-out paragraphs."""
    train = in_rows([p for i, p in enumerate(paragraphs) if i % 10], FLAGS.context)
    held_out = in_batches(in_rows(paragraphs[::10], FLAGS.context), seed=0)
    steps_per_epoch = len(in_batches(train, seed=0))

    trainer = jaxdist.DataParallel(
        loss_fn,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adam(FLAGS.learning_rate)),
        trainable=nnx.LoRAParam,
        shard_weights=FLAGS.shard_weights,
    )
    state = trainer.init(model)
    before = trainer.evaluate(state, held_out)["loss"]
    checkpoints = jaxdist.Checkpoints(pathlib.Path(FLAGS.workdir, "checkpoints"), best="eval/loss")

    def has_stopped_improving(state: jaxdist.TrainState, record: dict[str, float]) -> bool:
        record["eval/perplexity"] = math.exp(record["eval/loss"])
        scores = checkpoints.scores() | {state.step: record["eval/loss"]}
        return state.step - min(scores, key=scores.get) >= FLAGS.patience * steps_per_epoch

    state = jaxdist.fit(
        trainer,
        state,
        lambda epoch: in_batches(train, seed=epoch),
        epochs=FLAGS.epochs,
        eval_batches=held_out,
        eval_every=steps_per_epoch,
        on_eval=has_stopped_improving,
        checkpoints=checkpoints,
        checkpoint_every=10,
        logdir=FLAGS.workdir,
        log_every=10,
    )
    state = checkpoints.restore(state, "best")
    after = checkpoints.scores()[state.step]
    if jax.process_index() == 0:
        print(f"Held-out perplexity: {math.exp(before):.1f} before, {math.exp(after):.1f} after.")
    return trainer.model(state, gather=True)


def main(_: list[str]) -> None:
    import huggingface_hub
    import tokenizers

    logging.set_verbosity(logging.WARNING)
    text = pathlib.Path(FLAGS.text).expanduser().read_text(encoding="utf-8-sig")
    paragraphs = [" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip()]
    if len(paragraphs) < 10:  # Then each line is one.
        paragraphs = [line.strip() for line in text.splitlines() if line.strip()]
    if len(paragraphs) < 10:
        raise app.UsageError(f"{FLAGS.text} needs at least 10 lines of text.")

    jaxdist.initialize(cpu_devices=FLAGS.cpu_devices)
    config_file, weights_file, tokenizer_file = (
        huggingface_hub.hf_hub_download(FLAGS.model, name)
        for name in ("config.json", "model.safetensors", "tokenizer.json")
    )
    config = json.loads(pathlib.Path(config_file).read_text(encoding="utf-8"))
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    model = with_adapters(gpt2.pretrained(config, weights_file, config["n_positions"]), FLAGS.rank)
    tokens = [[config["bos_token_id"], *tokenizer.encode(part).ids] for part in paragraphs]
    model = fine_tune(model, tokens)
    if jax.process_index() == 0:
        gpt2.save(model, f"{FLAGS.workdir}/model")
    jaxdist.barrier("the model is saved")


if __name__ == "__main__":
    flags.DEFINE_string("text", None, "A UTF-8 text file to learn from.", required=True)
    flags.DEFINE_string("workdir", "tuned", "The folder for checkpoints, logs and the model.")
    flags.DEFINE_string("model", "distilbert/distilgpt2", "A GPT-2 on the Hugging Face Hub.")
    flags.DEFINE_integer("rank", 4, "The rank of the adapters.", lower_bound=1)
    flags.DEFINE_integer("context", 48, "The tokens in a row.", 1, 1024)
    flags.DEFINE_integer("batch_size", 8, "The rows in a step.", lower_bound=1)
    flags.DEFINE_float("learning_rate", 2e-3, "Adam's learning rate.")
    flags.DEFINE_integer("epochs", 3, "The most passes over the text.", lower_bound=1)
    flags.DEFINE_integer("patience", 1, "Stop after so many epochs without gain.", lower_bound=1)
    flags.DEFINE_bool("shard_weights", False, "Split the weights over the devices.")
    flags.DEFINE_integer("cpu_devices", None, "On a CPU, the devices in each process.", 1)
    app.run(main)
