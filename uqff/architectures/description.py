"""The form in which a family file describes an architecture. The defaults are a Llama's."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

from uqff.architectures.config_reader import ConfigReader
from uqff.architectures.example import Dimensions, ExampleTowers
from uqff.architectures.gguf_form import GgufForm
from uqff.architectures.modules import Switch
from uqff.architectures.parts import ExpertForm, Module, ModulePart
from uqff.architectures.roles import Role, Tower
from uqff.architectures.settings import Settings
from uqff.architectures.stand_in import StandIn
from uqff.core.model import Config
from uqff.core.view import View

Edit: TypeAlias = Callable[[dict[str, View], Config], None]
"""Changes a model's tensors and its config in place."""

Renames: TypeAlias = Mapping[str, str]
"""Regular expressions for parts of tensors' names, each with its replacement. All apply in turn."""

_USUAL_BODY = "model."

TWO_NORMS = {"input_layernorm": Role.ATTENTION_NORM, "post_attention_layernorm": Role.MLP_NORM}
FOUR_NORMS = {
    "input_layernorm": Role.ATTENTION_NORM,
    "post_attention_layernorm": Role.POST_ATTENTION_NORM,
    "pre_feedforward_layernorm": Role.MLP_NORM,
    "post_feedforward_layernorm": Role.POST_MLP_NORM,
}


def _need_no_stand_in(settings: Settings) -> None:
    return None


class MistralRsLoader(NamedTuple):
    """How mistral.rs's loader for an architecture differs from its loader for Llama.

    These are facts only. `uqff.targets.mistralrs` draws the consequences.
    """

    config: ConfigReader = ConfigReader()
    is_multimodal: bool = False  # it is one of the loaders for models that may have other towers
    class_name: str | None = None  # the class under which it runs the model, if that is another
    embedding_class: str | None = None  # the class under which it runs the model without a head
    # A regular expression that is found in the keys of the matrices that it reads from the residual
    # only. Routers and position tables need no mention.
    plain_keys: str | None = None
    text_models: tuple[str, ...] = ()  # those that it computes, where a config may name any
    assumes_tied: bool = False  # where the config has no `tie_word_embeddings`
    quantizes_routers: bool = False  # it reads routers from the shards, not from the residual
    cuts_gate_up: bool = False  # it cuts a fused gate and up projection in two as it loads it
    runs_mxfp4_experts: bool = False  # it loads them, though a CPU computes them wrongly
    needs_spares: bool = False  # it loads the weights that a blueprint lists as `Spare`
    needs_recurrent_block: bool = False  # it fails on a model whose every block is attention
    honours_adjacent_rope: bool = True  # it heeds the config's `_mistralrs_qk_rope_layout`
    picture_defaults: Mapping[str, Any] = {}  # what it needs in preprocessor_config.json
    deviation: str | None = None  # what it computes otherwise than transformers, from any file
    export_repairs: tuple[Edit, ...] = ()  # undo mistakes in the exports that mistral.rs writes


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    """All that is known of one `model_type`."""

    name: str  # the config's `model_type`
    class_name: str  # the entry in the config's `architectures`
    own_config: str | None = None  # the file that a form unknown to transformers has for a config

    # Each block holds attention (or what takes its place), an MLP (or experts), and these norms.
    attention: Module
    mlp: Module
    norms: Mapping[str, Role] = field(default_factory=TWO_NORMS.copy)
    norms_have_bias: bool = False
    norms_add_one: bool = False  # a norm multiplies by 1 plus its weight
    head_bias: Switch = False
    expert_form: ExpertForm = ExpertForm.SEPARATE  # how its checkpoints hold experts
    # The text model's parts outside its blocks, beyond the embedding and the final norm.
    other_parts: Callable[[Settings], Iterable[ModulePart]] = lambda _: ()
    extra_embedding_rows: int = 0  # beyond `vocab_size`, for tokens that are never predicted

    # The text model's tensors are `{prefix}{body}{embedding}`, `{prefix}{body}{blocks}.N.*`,
    # `{prefix}{body}{final_norm}` and `{prefix}{head}`.
    prefix: str = ""
    body: str = _USUAL_BODY
    embedding: str = "embed_tokens"
    blocks: str = "layers"
    final_norm: str | None = "norm"
    head: str = "lm_head"
    renames: Renames = field(default_factory=dict)  # from other names that transformers loads

    # What transformers assumes for keys that a config leaves out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    usual_sizes: Mapping[str, int] = field(default_factory=dict)  # only a `text_config` omits them
    aliases: Mapping[str, str] = field(default_factory=dict)  # the other name of a key
    is_tied_by_default: bool = False
    config_repairs: tuple[Edit, ...] = ()  # make a config written for mistral.rs suit transformers

    # A model of several towers. Those beside the text model are known by their prefixes alone.
    towers: Mapping[str, Tower] = field(default_factory=dict)
    text_model: "Architecture | None" = None  # the same model without them
    takes_any_text_model: bool = False  # its `text_config` may name another than `text_model`

    mistralrs: MistralRsLoader | None  # None if mistral.rs cannot load the architecture
    stand_in: Callable[[Settings], StandIn | None] = _need_no_stand_in  # what it gets instead
    gguf: GgufForm | None = None  # None if it is not written as GGUF
    simplify_for_gguf: Edit | None = None  # turns a model into another architecture that has a form

    # For the model generator: the config's keys beyond a Llama's, and any other towers.
    # Without an `example` the generator does not offer the architecture.
    example: Callable[[Dimensions], dict[str, Any]] | None = lambda _: {}
    example_towers: ExampleTowers | None = None

    def name_text_tensor(self, name: str) -> str:
        """Return what this model calls a tensor, given its name in the text model alone."""
        if name.startswith(_USUAL_BODY):
            return self.prefix + self.body + name.removeprefix(_USUAL_BODY)
        return self.prefix + name


# What is said of a model with towers as a whole. All else is said of its text model.
_WHOLE_MODEL_FIELDS = (
    "name",
    "class_name",
    "prefix",
    "body",
    "renames",
    "is_tied_by_default",
    "towers",
    "takes_any_text_model",
    "mistralrs",
)


def add_towers(text_model: Architecture, **changes: Any) -> Architecture:
    """Describe a model that has other towers beside a text model that also stands alone.

    It has no form in GGUF, which holds the text model only, and by default no example.
    """
    defaults = {**text_model.usual_sizes, **text_model.defaults}
    whole = replace(text_model, text_model=text_model, defaults=defaults)
    return replace(replace(whole, stand_in=_need_no_stand_in, gguf=None, example=None), **changes)


def swap_text_model(whole: Architecture, text_model: Architecture) -> Architecture:
    """Describe the same towers beside another text model."""
    return add_towers(text_model, **{name: getattr(whole, name) for name in _WHOLE_MODEL_FIELDS})
