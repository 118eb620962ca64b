"""Every loader of mistral.rs, on checkpoints that transformers saved and on our exports of them."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from shlex import split

import numpy as np
import pytest

import uqff
from tests.interop import assembled_models, llama_cpp, mistral_rs, saved_models
from tests.interop.saved_models import RECIPES, VOCABULARY
from tests.interop.support_table import ASSEMBLED, TEXT_MODELS_IN_GGUF
from tests.peers import need, smollm2, smolvlm
from tests.support import TINY, unpack

pytestmark = pytest.mark.peer

# None starts with "hello": mistral.rs warms up on that, and then misuses its cache in LFM2.
PROMPTS = ("the quick brown fox jumps over the lazy dog", "so it is", "and how are you")
SHARD = "q8_0-0.uqff"
ROUNDING = 3e-3  # two programs that compute the same differ by less, and q8_0 by ten times more

# mistral.rs computes these otherwise than transformers from any file, and the job must say so.
DEVIATIONS = {
    "llama4": "weighs the output",
    "hunyuan_v1_moe": "limits the tokens",
    "phi4mm": "adapter for images",
}
# It cannot run these from a checkpoint, or not rightly, so it has no export of its own to match.
REWRITTEN = (
    "granite",
    "granitemoehybrid-attention",
    "gemma4_text",
    "gemma4_unified_text",
    "gemma3_text-embedding",
    "gpt_oss",
)
DIFFUSION = "diffusion_gemma"


def start(kind, folder, isq=None, **options):
    package = need("mistralrs")
    which = getattr(package.Which, kind)(model_id=str(folder), **options)
    return package.Runner(which=which, in_situ_quant=isq, token_source="none")


def run(kind, folder, **options):
    """What mistral.rs makes of each prompt: log-probabilities, or an embedding."""
    model = start(kind, folder, **options)
    if kind == "Embedding":
        requests = map(need("mistralrs").EmbeddingRequest, PROMPTS)
        return np.array([model.send_embedding_request(request)[0] for request in requests])
    return np.array([mistral_rs.log_probabilities(model, VOCABULARY, text) for text in PROMPTS])


def export_and_run(kind, source, folder, **options):
    """Have mistral.rs quantize a checkpoint itself."""
    folder.mkdir()
    return run(kind, source, isq="q8_0", write_uqff=str(folder / "q8_0.uqff"), **options)


def predict(model, prompts=PROMPTS):
    """The same from transformers."""
    torch, results = need("torch"), []
    tokenizer = need("tokenizers").Tokenizer.from_file(str(TINY / "tokenizer.json"))
    for prompt in prompts:
        torch.manual_seed(0)  # a diffusion model starts from noise
        with torch.no_grad():
            output = model(input_ids=torch.tensor([tokenizer.encode(prompt).ids]))
        if hasattr(output, "logits"):
            results.append(output.logits[0, -1].log_softmax(-1).numpy())
            continue
        states = output.last_hidden_state[0]
        pooled = states.mean(0) if "gemma" in model.config.model_type else states[-1]
        results.append((pooled / pooled.norm()).numpy())
    return np.array(results)


def expect_deviation(name):
    if name not in DEVIATIONS:
        return contextlib.nullcontext()
    return pytest.warns(uqff.UqffWarning, match=DEVIATIONS[name])


def distance(found, expected):
    return np.abs(found - expected).max()


def entries(path):
    return unpack(path)[0]


def convert_there_and_back(source, folder):
    """Return a checkpoint that has been a dense export, and so has our names and our config."""
    uqff.convert(source, folder / "dense", "uqff")
    uqff.convert(folder / "dense", folder / "back", "safetensors")
    return folder / "back"


def round_to_q8_0(model):
    """Give a model in transformers the error of q8_0, in its weights and in their inputs."""
    torch, gguf = need("torch"), need("gguf")

    def round_rows(values):
        q8_0 = gguf.GGMLQuantizationType.Q8_0
        return torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), q8_0), q8_0))

    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and "router" not in name and not name.endswith("bias"):
            parameter.data = round_rows(parameter.data)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0]))
    return model


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in (*REWRITTEN, DIFFUSION)])
def test_an_export_runs_as_its_source_and_is_that_of_mistralrs(name, tmp_path):
    recipe, source, ours = RECIPES[name], tmp_path / "source", tmp_path / "ours"
    expected, deviation = predict(saved_models.save(recipe, source)), DEVIATIONS.get(name)
    assert uqff.verify(source).findings == ()
    with expect_deviation(name):
        uqff.quantize(source, ours, "q8_0")
        back = convert_there_and_back(source, tmp_path)
    assert len(uqff.verify(ours, original=source).findings) == bool(deviation)
    assert distance(predict(saved_models.load(recipe, back)), expected) == 0

    dense = run(recipe.kind, back)
    assert (distance(dense, expected) < ROUNDING) == (deviation is None)
    gap = distance(export_and_run(recipe.kind, back, tmp_path / "theirs"), dense)
    found = run(recipe.kind, ours, from_uqff=SHARD)
    assert distance(found, dense if deviation else expected) <= 1.5 * gap
    assert entries(ours / SHARD) == entries(tmp_path / "theirs" / SHARD)


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_model_that_mistralrs_cannot_take_as_it_is_runs_rewritten(name, tmp_path):
    recipe, source, ours = RECIPES[name], tmp_path / "source", tmp_path / "ours"
    model = saved_models.save(recipe, source)
    expected = predict(model)
    uqff.quantize(source, ours, "q8_0")
    assert uqff.verify(ours, original=source).findings == ()
    gap = distance(predict(round_to_q8_0(model)), expected)
    assert distance(run(recipe.kind, ours, from_uqff=SHARD), expected) <= 1.5 * gap

    uqff.convert(source, tmp_path / "exact", "uqff", dtype="f32")
    assert (
        distance(run(recipe.kind, tmp_path / "exact", from_uqff="f32-0.uqff"), expected) < ROUNDING
    )
    uqff.convert(tmp_path / "exact", tmp_path / "back", "safetensors")
    assert entries(tmp_path / "back/model.safetensors") == entries(source / "model.safetensors")
    assert distance(predict(saved_models.load(recipe, tmp_path / "back")), expected) == 0


def test_diffusion_gemma_of_which_mistralrs_gives_no_probabilities_writes_text(tmp_path):
    recipe, source, ours = RECIPES[DIFFUSION], tmp_path / "source", tmp_path / "ours"
    expected = predict(saved_models.save(recipe, source))
    uqff.quantize(source, ours, "q8_0")
    assert uqff.verify(ours, original=source).findings == ()
    back = convert_there_and_back(source, tmp_path)
    assert distance(predict(saved_models.load(recipe, back)), expected) == 0
    theirs = mistral_rs.export(back, tmp_path / "theirs", "q8_0", multimodal=True)
    assert entries(ours / SHARD) == entries(theirs / SHARD)
    assert mistral_rs.complete(mistral_rs.load(ours, multimodal=True), PROMPTS[0])


@pytest.mark.parametrize("name", [name for name in ASSEMBLED if "voxtral" not in name])
def test_an_assembled_checkpoint_runs_as_its_text_model(name, tmp_path):
    source, ours = tmp_path / "source", tmp_path / "ours"
    expected = predict(ASSEMBLED[name](source))
    with expect_deviation(name):
        uqff.quantize(source, ours, "q8_0")
    assert len(uqff.verify(ours, quick=True).findings) == (name in DEVIATIONS)
    if name == "gemma3n":  # mistral.rs needs unused tensors that transformers does not save
        source = convert_there_and_back(source, tmp_path)
    shutil.copy(ours / "config.json", source)
    gap = distance(export_and_run("MultimodalPlain", source, tmp_path / "theirs"), expected)
    assert gap < 0.5
    assert distance(run("MultimodalPlain", ours, from_uqff=SHARD), expected) <= 1.5 * gap
    layers, theirs = entries(ours / SHARD), entries(tmp_path / "theirs" / SHARD)
    # For both Phis, mistral.rs makes layers that it then cannot load.
    assert layers.items() <= theirs.items() if "phi" in name else layers == theirs
    shutil.rmtree(tmp_path)  # two of the towers have 600 MB


def test_voxtral_runs_from_mistrals_own_form(tmp_path):
    assembled_models.save_voxtral(source := tmp_path / "source")
    uqff.quantize(source, ours := tmp_path / "ours", "q8_0")
    assert uqff.verify(ours, original=source).findings == ()
    named = {"arch": need("mistralrs").MultimodalArchitecture.Voxtral}
    expected = export_and_run("MultimodalPlain", source, tmp_path / "theirs", **named)
    assert entries(ours / SHARD) == entries(tmp_path / "theirs" / SHARD)
    assert distance(run("MultimodalPlain", ours, from_uqff=SHARD, **named), expected) < ROUNDING


def save_packed_gpt_oss(folder):
    """Save GPT-OSS with its experts in MXFP4, and return the model that those blocks stand for."""
    torch, safetensors = need("torch"), need("safetensors.torch")
    model = saved_models.save(RECIPES["gpt_oss"], folder)
    tensors = {name: tensor.to(torch.bfloat16) for name, tensor in model.state_dict().items()}
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, columns, rows = tensors.pop(name).shape
        scales = torch.randint(120, 123, (experts, rows, columns // 32), dtype=torch.uint8)
        blocks = torch.randint(256, (*scales.shape, 16), dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        unpack_blocks = need("transformers.integrations.mxfp4").convert_moe_packed_tensors
        model.get_parameter(name).data = unpack_blocks(blocks, scales).float()
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def test_gpt_oss_runs_from_the_blocks_that_it_is_published_in(tmp_path):
    source, ours = tmp_path / "source", tmp_path / "ours"
    expected = predict(save_packed_gpt_oss(source))
    assert uqff.verify(source).findings == ()
    uqff.quantize(source, ours, "q8_0")
    assert uqff.verify(ours, original=source).findings == ()
    shutil.copy(ours / "config.json", source)
    gap = distance(export_and_run("Plain", source, tmp_path / "theirs"), expected)
    assert distance(run("Plain", ours, from_uqff=SHARD), expected) <= 1.5 * gap < 0.3
    assert entries(ours / SHARD) == entries(tmp_path / "theirs" / SHARD)


def test_gpt_oss_keeps_its_blocks_when_converted_and_is_as_wrong_on_a_cpu_as_we_warn(tmp_path):
    source, kept = tmp_path / "source", tmp_path / "dense"
    expected = predict(save_packed_gpt_oss(source))
    with pytest.warns(uqff.UqffWarning, match="wrongly on a CPU"):
        back = convert_there_and_back(source, tmp_path)
    assert distance(predict(saved_models.load(RECIPES["gpt_oss"], back)), expected) == 0
    key = "model.layers.1.mlp.experts.gate_up_proj"
    published = entries(source / "model.safetensors")[f"{key}_blocks"]
    assert entries(kept / "mxfp4-0.uqff")[f"{key}.weight"][2] == published[2]
    assert distance(run("Plain", kept, from_uqff="mxfp4-0.uqff"), expected) > 1

    # UQFF 0.x holds the published tensors in its residual, where they stay when it is upgraded.
    uqff.convert(source, old := tmp_path / "old", "uqff-0")
    assert entries(old / "residual.safetensors")[f"{key}_blocks"] == published
    with pytest.warns(uqff.UqffWarning, match="wrongly on a CPU"):
        uqff.convert(old, tmp_path / "upgraded", "uqff")
    for export in (kept, old):
        uqff.convert(export, mended := tmp_path / f"{export.name}-mended", "uqff", fallback="q8_0")
        assert (
            distance(run("Plain", mended, from_uqff=next(mended.glob("*.uqff")).name), expected)
            < 0.2
        )


@pytest.mark.parametrize(
    "name",
    [
        *("gemma3", "llava_next", "mistral3", "mllama", "lfm2_vl", "qwen2_5_vl", "gemma4_unified"),
        *("mixtral", "granitemoehybrid", "qwen3_moe", "lfm2_moe", "qwen3_5_moe"),
    ],
)
def test_the_names_that_a_model_has_in_memory_give_the_same_export(name, tmp_path):
    model = saved_models.build(RECIPES[name])
    for form, is_published in {"published": True, "in-memory": False}.items():
        model.save_pretrained(tmp_path / form, save_original_format=is_published)
        saved_models.write_side_files(RECIPES[name], tmp_path / form)
        uqff.quantize(tmp_path / form, tmp_path / f"{form}-export", "q8_0")
    for file in (SHARD, "residual.safetensors"):
        assert entries(tmp_path / "published-export" / file) == entries(
            tmp_path / "in-memory-export" / file
        )
    assert uqff.verify(tmp_path / "published-export", original=tmp_path / "in-memory").ok


@pytest.mark.parametrize("name", ["idefics2", "gemma4-moe", "gemma4_unified"])
def test_convert_mends_what_mistralrs_misnames_in_its_own_export(name, tmp_path):
    recipe, source = RECIPES[name], tmp_path / "source"
    saved_models.save(recipe, source)
    back = convert_there_and_back(source, tmp_path)
    expected = export_and_run(recipe.kind, back, tmp_path / "theirs")
    assert uqff.verify(tmp_path / "theirs", original=source).ok == (name != "idefics2")
    uqff.convert(tmp_path / "theirs", mended := tmp_path / "mended", "uqff")
    assert uqff.verify(mended, original=source).findings == ()
    assert distance(run(recipe.kind, mended, from_uqff=SHARD), expected) < ROUNDING


def test_a_layer_that_the_loader_reads_from_the_residual_is_found_and_moved(tmp_path):
    recipe, source, export = RECIPES["llava"], tmp_path / "source", tmp_path / "export"
    expected = predict(saved_models.save(recipe, source))
    uqff.quantize(source, tmp_path / "ours", "q8_0")
    # Under an unknown name, every matrix becomes a layer, as it might in another tool's export.
    unknown = convert_there_and_back(source, tmp_path)
    (unknown / "config.json").write_text('{"model_type": "new"}')
    with pytest.warns(uqff.UqffWarning, match="has no loader"):
        uqff.quantize(unknown, export, "q8_0")
    shutil.copy(tmp_path / "ours/config.json", export)
    with pytest.raises(ValueError, match="cannot find tensor multi_modal_projector"):
        start(recipe.kind, export, from_uqff=SHARD)

    (finding,) = uqff.verify(export).findings
    assert finding.tensor == "multi_modal_projector.linear_1.weight"
    result = uqff.convert(export, mended := tmp_path / "mended", "uqff")
    assert any("to the residual" in repair.change for repair in result.repairs)
    assert uqff.verify(mended).findings == ()
    assert distance(run(recipe.kind, mended, from_uqff=SHARD), expected) < 0.2


@pytest.mark.parametrize("name", TEXT_MODELS_IN_GGUF)
def test_the_text_model_alone_runs_in_llama_cpp(name, tmp_path):
    recipe, source, file = RECIPES[name], tmp_path / "source", tmp_path / "model.gguf"
    expected = predict(saved_models.save(recipe, source), PROMPTS[:1])
    uqff.convert(source, file, dtype="f32")
    (finding,) = uqff.verify(file, original=source).findings
    assert "the text model alone" in finding.message
    logits = llama_cpp.logits(file, PROMPTS[0])[1][-1]
    assert distance(logits - np.logaddexp.reduce(logits), expected[0]) < 0.01


def read_commands(printed):
    return [split(line) for line in printed.partition("To run it")[2].splitlines()[1:]]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "idefics3", "qwen3-embedding", "voxtral"])
def test_the_closing_command_runs_an_export(name, cli, tmp_path):
    source, export = tmp_path / "source", tmp_path / "it's here"
    if name == "voxtral":
        assembled_models.save_voxtral(source)
    else:
        saved_models.save(RECIPES[name], source)
    python, program = read_commands(cli("quantize", source, "-t", "q8_0", "-o", export).out)
    done = subprocess.run([sys.executable, *python[1:]], capture_output=True, check=False)
    assert (python[0], done.returncode) == ("python", 0), done.stderr
    assert done.stdout.strip()
    assert program[-4:] == ["-m", str(export), "--from-uqff", SHARD]
    assert ("embedding" in program) == ("embedding" in name)


def test_the_closing_command_runs_a_gguf_that_is_split(cli, tmp_path):
    options = ("--to", "gguf", "--max-shard-size", "100MB", "-o", tmp_path / "it's here")
    (command,) = read_commands(cli("quantize", smollm2(), "-t", "q8_0", *options).out)
    question = ("-p", "What is the capital of France?", "--single-turn", "-n", 16, "--temp", 0)
    assert "Paris" in llama_cpp.run(*command, *question, "-c", 256, "-t", 1)


def test_smolvlm_knows_paris_and_sees_a_colour(tmp_path):
    source = shutil.copytree(
        smolvlm(), tmp_path / "source", copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    # Left as it is, the processor would blow a picture up to 17 tiles, which takes minutes.
    settings = json.loads((file := source / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(
        json.dumps(settings | {"do_image_splitting": False, "size": {"longest_edge": 512}})
    )
    uqff.quantize(source, tmp_path / "export", "q8_0")
    model = mistral_rs.load(tmp_path / "export", multimodal=True)

    def ask(question, *pictures):
        content = [{"type": "image_url", "image_url": {"url": str(path)}} for path in pictures]
        content.append({"type": "text", "text": question})
        messages = [{"role": "user", "content": content if pictures else question}]
        request = need("mistralrs").ChatCompletionRequest(
            messages, "default", max_tokens=12, top_k=1
        )
        return model.send_chat_completion_request(request).choices[0].message.content.lower()

    assert "paris" in ask("What is the capital of France?")
    need("PIL.Image").new("RGB", (512, 512), "red").save(tmp_path / "plain.png")
    assert re.search(r"\bred\b", ask("What colour is this picture?", tmp_path / "plain.png"))
