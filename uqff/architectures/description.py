"""The form in which a family file describes an architecture. The defaults are a Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.example import Dimensions, ExampleTowers
from uqff.architectures.gguf_form import GgufForm
from uqff.architectures.modules import Switch
from uqff.architectures.parts import Module
from uqff.architectures.roles import Role, Tower
from uqff.core.model import Config
from uqff.core.view import View

Edit: TypeAlias = Callable[[dict[str, View], Config], None]
"""Changes a model's tensors and its config in place."""

TWO_NORMS = {"input_layernorm": Role.ATTENTION_NORM, "post_attention_layernorm": Role.MLP_NORM}


class MistralRsLoader(NamedTuple):
    """How mistral.rs's loader for an architecture differs from its loader for Llama.

    These are facts only. `uqff.targets.mistralrs` draws the consequences.
    """

    config: ConfigReader = ConfigReader()
    assumes_tied: bool = False  # where the config has no `tie_word_embeddings`
    quantizes_routers: bool = False  # it reads routers from the shards, not from the residual
    cuts_gate_up: bool = False  # it cuts a fused gate and up projection in two as it loads it
    runs_mxfp4_experts: bool = False
    needs_recurrent_block: bool = False  # it fails on a model whose every block is attention
    honours_adjacent_rope: bool = True  # it heeds the config's `_mistralrs_qk_rope_layout`
    export_repairs: tuple[Edit, ...] = ()  # undo mistakes in the exports that mistral.rs writes


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """All that is known of one `model_type`."""

    name: str  # the config's `model_type`
    class_name: str  # the entry in the config's `architectures`

    # Each block holds attention (or what takes its place), an MLP (or experts), and these norms.
    attention: Module
    mlp: Module
    norms: Mapping[str, Role] = field(default_factory=TWO_NORMS.copy)
    norms_have_bias: bool = False
    norms_add_one: bool = False  # a norm multiplies by 1 plus its weight
    head_bias: Switch = False

    # The text model's tensors are `{prefix}{body}{embedding}`, `{prefix}{body}{blocks}.N.*`,
    # `{prefix}{body}{final_norm}` and `{prefix}{head}`.
    prefix: str = ""
    body: str = "model."
    embedding: str = "embed_tokens"
    blocks: str = "layers"
    final_norm: str = "norm"
    head: str = "lm_head"

    # What transformers assumes for keys that a config leaves out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # the other name of a key
    is_tied_by_default: bool = False
    config_repairs: tuple[Edit, ...] = ()  # make a config written for mistral.rs suit transformers

    # A model of several towers. Those beside the text model are known by their prefixes alone.
    towers: Mapping[str, Tower] = field(default_factory=dict)
    text_model: "Architecture | None" = None  # the same model without them

    mistralrs: MistralRsLoader | None  # None if mistral.rs cannot load the architecture
    gguf: GgufForm | None = None  # None if it is not written as GGUF

    # For the model generator: the config's keys beyond a Llama's, and any other towers.
    example: Callable[[Dimensions], dict[str, Any]] = lambda _: {}
    example_towers: ExampleTowers | None = None
