"""A job warns of each payload that differs from its digest, whatever it makes of that payload."""

import re
from functools import partial

import pytest

import uqff
from tests.support import TINY, flip
from uqff.execution import fill

UP, Q = "model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj.weight"

JOBS = {
    "copy": lambda source, out: uqff.convert(source, out, "uqff", max_shard_size="300KB"),
    "records": lambda source, out: uqff.convert(source, out, "uqff-0"),
    "decode": lambda source, out: uqff.convert(
        source, out, "safetensors", dtype="f32", max_shard_size="300KB"
    ),
    "gguf": lambda source, out: uqff.convert(source, out, "gguf"),
    "quantize": lambda source, out: uqff.quantize(source, out, "q4_0,q5_0"),
}

pytestmark = pytest.mark.filterwarnings("ignore:.* is quantized already")


def assert_named(job, file, entry):
    with pytest.warns(uqff.UqffWarning) as caught:
        job()
    (message,) = [str(warning.message) for warning in caught if "digests" in str(warning.message)]
    assert re.match(re.escape(f"{file}: ['{entry}'] differ from their digests"), message)


# GGUF moves the rows of Q, and widens norms.
@pytest.mark.parametrize("entry", [UP, Q, "model.norm.weight"])
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_no_job_passes_over_a_flipped_bit(tmp_path, job, entry):
    uqff.quantize(TINY, source := tmp_path / "source", "q4k")
    job(source, tmp_path / "sound")
    assert_named(lambda: job(source, tmp_path / "damaged"), flip(source, entry), entry)


@pytest.mark.parametrize(
    ("type", "part"),
    [
        ("afq4", ".scales"),
        ("afq4", ".biases"),
        ("hqq4", ".zeros"),
        ("fp8", ".dequant_w_scale"),
        ("mxfp4", ".scales"),
    ],
)
def test_scales_count_as_well(tmp_path, type, part):
    uqff.quantize(TINY, source := tmp_path / "source", type)
    assert_named(
        lambda: JOBS["decode"](source, tmp_path / "out"), flip(source, UP + part), UP + part
    )


def test_one_expert_of_a_stack_is_named(tmp_path):
    entry = "model.layers.1.mlp.experts.1.up_proj.weight"
    uqff.make_model(tmp_path / "made", "qwen3_moe")
    uqff.convert(tmp_path / "made", source := tmp_path / "source", "safetensors")
    assert_named(lambda: JOBS["quantize"](source, tmp_path / "out"), flip(source, entry), entry)


def test_a_resumed_job_tells_what_the_interrupted_one_found(tmp_path, monkeypatch):
    uqff.quantize(TINY, source := tmp_path / "source", "q4k")
    file, hash_span, hashed = flip(source, UP), fill.hash_span, []
    with uqff.open(source) as model:
        flipped = str(file), model[UP].offset

    def fail_once_past_it(span):
        hashed.append((span.source.name, span.offset))
        if hashed[-2:-1] == [flipped]:
            raise OSError("the disk is gone")
        return hash_span(span)

    def job():
        uqff.convert(source, tmp_path / "out.gguf", threads=1)

    monkeypatch.setattr(fill, "hash_span", fail_once_past_it)
    with pytest.raises(OSError, match="the disk is gone"):
        job()
    assert_named(job, file, UP)
    assert hashed.count(flipped) == 1


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_strict_job_refuses_it(tmp_path, monkeypatch, job):
    uqff.quantize(TINY, source := tmp_path / "source", "q4k")
    flip(source, UP)
    for name in ("convert", "quantize"):
        monkeypatch.setattr(uqff, name, partial(getattr(uqff, name), strict=True))
    with pytest.raises(uqff.InvalidError, match=f"{UP}.*differ from their digests"):
        job(source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_strict_job_refuses_what_a_lenient_one_has_staged(tmp_path):
    uqff.convert(TINY, source := tmp_path / "source", "safetensors")
    flip(source, UP)

    def interrupt_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.warns(uqff.UqffWarning, match="digests"), pytest.raises(KeyboardInterrupt):
        uqff.quantize(source, tmp_path / "out", "q8_0", progress=interrupt_at_the_end)
    with pytest.raises(uqff.InvalidError, match="differ from their digests"):
        uqff.quantize(source, tmp_path / "out", "q8_0", strict=True)
