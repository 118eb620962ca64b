"""Voxtral Realtime, which transcribes speech, in the form in which Mistral itself publishes it.

That form is `consolidated.safetensors` with `params.json`, and mistral.rs reads no other. It has no
`model_type`, so the name here is ours.
"""

from collections.abc import Iterator

from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.description import Architecture, MistralRsLoader
from uqff.architectures.parts import Linear, ModulePart
from uqff.architectures.roles import Role, Tower
from uqff.architectures.settings import Settings

_INPUTS = "mm_streams_embeddings.embedding_module."


def _list_attention(settings: Settings, block: int) -> Iterator[ModulePart]:
    hidden, has_bias = settings.hidden, settings.get_flag("use_biases")
    queries, keys = settings.heads * settings.head_dim, settings.kv_heads * settings.head_dim
    yield Linear("attention.wq", Role.QUERY, queries, hidden, has_bias)
    yield Linear("attention.wk", Role.KEY, keys, hidden, has_bias)
    yield Linear("attention.wv", Role.VALUE, keys, hidden, has_bias)
    yield Linear("attention.wo", Role.ATTENTION_OUTPUT, hidden, queries, has_bias)


def _list_mlp(settings: Settings, block: int) -> Iterator[ModulePart]:
    hidden, has_bias = settings.hidden, settings.get_flag("use_biases")
    width = settings.get_size("hidden_dim")
    yield Linear("feed_forward.w1", Role.GATE, width, hidden, has_bias)
    yield Linear("feed_forward.w3", Role.UP, width, hidden, has_bias)
    yield Linear("feed_forward.w2", Role.DOWN, hidden, width, has_bias)
    if settings.get_flag("ada_rms_norm_t_cond"):  # the MLP's input is scaled by the delay
        rank = settings.get_size("ada_rms_norm_t_cond_dim", 32)
        yield Linear("ada_rms_norm_t_cond.0", Role.OTHER, rank, hidden)
        yield Linear("ada_rms_norm_t_cond.2", Role.OTHER, hidden, rank)


VOXTRAL = Architecture(
    name="voxtral_consolidated",
    class_name="VoxtralRealtimeForConditionalGeneration",
    own_config="params.json",
    attention=_list_attention,
    mlp=_list_mlp,
    norms={"attention_norm": Role.ATTENTION_NORM, "ffn_norm": Role.MLP_NORM},
    body="",
    embedding=f"{_INPUTS}tok_embeddings",
    head="output",
    is_tied_by_default=True,
    aliases={
        "tie_word_embeddings": "tied_embeddings",
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "num_key_value_heads": "n_kv_heads",
    },
    towers={
        f"{_INPUTS}whisper_encoder.": Tower.AUDIO,
        f"{_INPUTS}audio_language_projection.": Tower.PROJECTOR,
    },
    mistralrs=MistralRsLoader(
        config=ConfigReader(needed_keys=()), is_multimodal=True, assumes_tied=True
    ),
    example=None,
)

ARCHITECTURES = (VOXTRAL,)
