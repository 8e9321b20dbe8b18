"""Generates text from GPT-2 with ONNX Runtime, in an environment that needs no JAX.

First, where jaxdist is installed:

    python examples/gpt2.py --bundle=distilgpt2
    jaxdist convert distilgpt2 prefill.onnx --function=prefill
    jaxdist convert distilgpt2 decode.onnx --function=decode

Then, anywhere that has the two files:

    pip install onnxruntime huggingface_hub 'tokenizers>=1'
    python examples/gpt2_onnx.py

It prints the same text as `examples/gpt2.py`.
"""

import argparse

import numpy as np
import onnxruntime


def call(session: onnxruntime.InferenceSession, feeds: dict) -> dict[str, np.ndarray]:
    """Returns the outputs by name. One that has the name of an input ends in `.out` in the file."""
    names = [output.name.removesuffix(".out") for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def generate(prefill_file: str, decode_file: str, prompt: list[int], steps: int) -> list[int]:
    """Returns the prompt, and then the likeliest token `steps` times."""
    prefill, decode = map(onnxruntime.InferenceSession, (prefill_file, decode_file))
    context = decode.get_inputs()[-1].shape[2]
    if not 0 < len(prompt) <= context - steps:
        raise SystemExit(f"The prompt must have a token, and with --steps fit in {context} tokens.")
    text, out = list(prompt), call(prefill, {"tokens": np.array([prompt], np.int32)})
    for _ in range(steps):
        token = out.pop("logits").argmax(-1).astype(np.int32)  # What is left is the cache.
        out = call(decode, {"token": token, "position": np.array(len(text), np.int32), **out})
        text.append(int(token[0]))
    return text


def main() -> None:
    import huggingface_hub
    import tokenizers

    parser = argparse.ArgumentParser(description="Generates text from GPT-2 with ONNX Runtime.")
    parser.add_argument("--prefill", default="prefill.onnx")
    parser.add_argument("--decode", default="decode.onnx")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="Whose tokenizer to use.")
    parser.add_argument("--prompt", default="The history of the Roman Empire began")
    parser.add_argument("--steps", type=int, default=50, help="The number of tokens to add.")
    options = parser.parse_args()
    tokenizer_file = huggingface_hub.hf_hub_download(options.model, "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    prompt = tokenizer.encode(options.prompt).ids
    print(tokenizer.decode(generate(options.prefill, options.decode, prompt, options.steps)))


if __name__ == "__main__":
    main()
