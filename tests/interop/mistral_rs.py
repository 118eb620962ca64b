"""Driving mistral.rs through its Python package."""

import os

import numpy as np

from tests.peers import need

PROMPT = "the quick brown fox"

# These must be set before the import. One thread is many times quicker on tiny models.
for name, value in {"RUST_LOG": "off", "RAYON_NUM_THREADS": "1", "CANDLE_NUM_THREADS": "1"}.items():
    os.environ.setdefault(name, value)
os.environ["MISTRALRS_CPU_KV_F32"] = "1"


def runner(folder, *, multimodal=False, isq=None, **options):
    """Load a folder. `options`, such as `from_uqff` and `dtype`, go to the model's description."""
    package = need("mistralrs")
    which = package.Which.MultimodalPlain if multimodal else package.Which.Plain
    return package.Runner(
        which=which(model_id=str(folder), **options), in_situ_quant=isq, token_source="none"
    )


def load(folder, **options):
    """Load the one UQFF export in a folder."""
    (first,) = folder.glob("*-0.uqff")
    return runner(folder, from_uqff=first.name, **options)


def export(source, output, type, **options):
    """Have mistral.rs write its own export of a checkpoint."""
    output.mkdir(parents=True, exist_ok=True)
    runner(source, isq=type, write_uqff=str(output / f"{type}.uqff"), **options)
    return output


def log_probabilities(model, vocabulary=288, prompt=PROMPT):
    """The whole distribution of the first token. Many faults show only when one is generated."""
    request = need("mistralrs").ChatCompletionRequest(
        model="default",
        messages=prompt,
        max_tokens=1,
        top_k=1,
        logprobs=True,
        top_logprobs=vocabulary,
    )
    result = np.full(vocabulary, np.nan)
    for entry in (
        model.send_chat_completion_request(request).choices[0].logprobs.content[0].top_logprobs
    ):
        result[entry.token] = entry.logprob
    return result


def complete(model, prompt, tokens=8):
    request = need("mistralrs").CompletionRequest(
        model="default", prompt=prompt, max_tokens=tokens, top_k=1
    )
    return model.send_completion_request(request).choices[0].text
