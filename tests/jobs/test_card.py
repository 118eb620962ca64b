"""The README.md that `--card` writes."""

import pytest
import yaml

import uqff
from tests.support import TINY, copy


def read_card(folder):
    _, front_matter, text = (folder / "README.md").read_text("utf-8").split("---\n", 2)
    rows = [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")]
    return yaml.safe_load(front_matter), rows[1:], text


def test_a_card_lists_the_files_and_says_how_to_run_one(cli, tmp_path):
    source = copy(TINY, tmp_path / "models--org--Tuned" / "snapshots" / "abc")
    (source / "README.md").write_text(
        "---\nlicense: mit\nbase_model: org/Base\ntags: [chat]\n---\n"
    )
    call = ("quantize", source, "-o", tmp_path / "out", "--to", "gguf", "--mix", "Q8_0,F16")
    assert cli(*call, "--card").status == 0
    fields, rows, text = read_card(tmp_path / "out")
    assert fields == {
        "license": "mit",
        "base_model": "org/Tuned",
        "base_model_relation": "quantized",
        "tags": ["chat", "gguf"],
    }
    size = (tmp_path / "out" / "Tuned-Q8_0.gguf").stat().st_size
    link = "[Tuned-Q8_0.gguf](Tuned-Q8_0.gguf)"
    assert rows[0][:3] == ["Q8_0", link, f"{size / 1024:.1f} KiB"]
    assert [float(row[3]) for row in rows] == pytest.approx([8.5, 16], abs=0.05)
    assert "llama-cli -m Tuned-Q8_0.gguf" in text


def test_the_card_of_an_embedding_model_serves_it(tmp_path):
    uqff.make_model(tmp_path / "source", "qwen3")
    (tmp_path / "source" / "modules.json").write_text("[]")
    uqff.quantize(tmp_path / "source", tmp_path / "out", "q8_0", card=True)
    _, _, text = read_card(tmp_path / "out")
    assert "mistralrs serve embedding -m . --from-uqff q8_0-0.uqff" in text


def test_a_later_job_adds_its_row_and_keeps_what_the_owner_wrote(tmp_path):
    uqff.quantize(TINY, tmp_path, "q4k", card=True)
    with (tmp_path / "README.md").open("a") as card:
        card.write("\nMy own words.\n")
    uqff.quantize(TINY, tmp_path, "q8_0", card=True)
    fields, rows, text = read_card(tmp_path)
    assert (fields, [row[0] for row in rows]) == ({"tags": ["uqff"]}, ["q4k", "q8_0"])
    assert "--from-uqff q4k-0.uqff" in text
    uqff.quantize(TINY, tmp_path, "q4k", card=True, force=True)
    _, rows, text = read_card(tmp_path)
    assert sorted(row[0] for row in rows) == ["q4k", "q8_0"]
    assert text.endswith("My own words.\n")


def test_another_readme_is_not_replaced_unasked_and_the_sources_never(tmp_path):
    (tmp_path / "README.md").write_text("Notes")
    with pytest.raises(FileExistsError, match="README"):
        uqff.convert(TINY, tmp_path / "model.gguf", card=True)
    source = copy(TINY, tmp_path / "source")
    (source / "README.md").write_text("Notes")
    with pytest.raises(ValueError, match="source's own"):
        uqff.convert(source, source / "model.gguf", card=True, force=True)
    assert {(folder / "README.md").read_text() for folder in (tmp_path, source)} == {"Notes"}


def test_text_from_the_source_stays_text(tmp_path):
    keys = {"general.name": "<b>[x](y)\n# z", "general.license": "mit\n---\nother: 1"}
    uqff.convert(TINY, tmp_path / "source.gguf", set=keys)
    uqff.convert(tmp_path / "source.gguf", tmp_path / "out", "gguf", name="a [b] $c", card=True)
    fields, rows, text = read_card(tmp_path / "out")
    assert list(fields) == ["license", "tags"]
    assert text.splitlines()[1] == r"# \<b\>\[x\](y)\\n\# z in GGUF"
    assert rows[0][1] == r"[a \[b\] \$c.gguf](a%20%5Bb%5D%20%24c.gguf)"
    assert "-m 'a [b] $c.gguf'" in text


def test_a_card_is_for_uqff_and_gguf(cli, tmp_path):
    assert cli("convert", TINY, "-o", tmp_path, "--to", "safetensors", "--card").status == 2
    assert list(tmp_path.iterdir()) == []
