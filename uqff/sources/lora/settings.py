"""An adapter's adapter_config.json: whether it can be merged, and with which scales."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote as quote_url

from uqff.errors import InvalidError, UnsupportedError, quote
from uqff.formats.jsontext import read_object
from uqff.sources.adapters import ADAPTER_CONFIG
from uqff.storage.folder import Folder, is_url

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_DEFAULT_RANK = _DEFAULT_ALPHA = 8  # PEFT's

# PEFT turns each variant of LoRA on with a key of this form. So one that is unknown is refused too.
_VARIANT_KEY = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
_MERGEABLE_VARIANTS = (
    "use_dora",
    "use_rslora",
    # These shape only the training. `init_lora_weights` tells whether they changed the base.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
    "velora_config",
)
_STARTS_THAT_CHANGE_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")
_REMEDY = "merge it with PEFT's merge_and_unload, if that can"


class LoraSettings:
    """The config of a LoRA.

    Attributes:
        file: The config's path, for messages.

    Raises:
        InvalidError: The folder has no config, or a value in it makes no sense.
        UnsupportedError: It is the config of an adapter that cannot be merged here.
    """

    def __init__(self, folder: Folder) -> None:
        if not folder.has(ADAPTER_CONFIG):
            message = f"it has no {ADAPTER_CONFIG}, which says how strongly an adapter applies"
            raise InvalidError("adapter-valid", message, file=folder.name)
        self.file = folder.path(ADAPTER_CONFIG)
        self._folder = folder
        self._config = read_object(folder.open(ADAPTER_CONFIG))
        if cause := _explain_other_kind(self._config):
            raise UnsupportedError("adapter-kind", cause, file=self.file)
        self._ranks = self._compile_patterns("rank_pattern")
        self._alphas = self._compile_patterns("alpha_pattern")

    def is_on(self, key: str) -> bool:
        """Tell whether a switch, such as `use_dora`, is on."""
        return bool(self._get(key, bool, False))

    @property
    def version(self) -> tuple[int, ...]:
        """The release of PEFT that saved the adapter. It is empty if the config does not say."""
        numbers = re.findall(r"[0-9]{1,9}", self._get("peft_version", str, ""))
        return tuple(map(int, numbers[:3]))

    def is_saved_whole(self, module: str) -> bool:
        """Tell whether training changed a copy of this module, and left the original alone."""
        return module.endswith(tuple(map(str, self._get("modules_to_save", list, []))))

    def find_rank(self, module: str) -> int:
        """Return the rank of a module's factors."""
        rank = _look_up(self._ranks, module, self._config.get("r", _DEFAULT_RANK))
        if type(rank) is not int or rank < 1:
            raise self._make_error(f"the rank of {quote(module)} is {quote(rank)}, not a count")
        return rank

    def find_scale(self, module: str) -> float:
        """Return what the product of a module's factors is multiplied by."""
        alpha = _look_up(self._alphas, module, self._config.get("lora_alpha", _DEFAULT_ALPHA))
        if type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise self._make_error(f"the alpha of {quote(module)} is {quote(alpha)}, not a number")
        rank = self.find_rank(module)
        return float(alpha) / (math.sqrt(rank) if self.is_on("use_rslora") else rank)

    def list_trained_tokens(self, module: str) -> list[int]:
        """Return the rows of an embedding that `trainable_token_indices` names."""
        tokens = self._config.get("trainable_token_indices")
        if isinstance(tokens, dict):
            tokens = next((tokens[key] for key in tokens if module.endswith(key)), None)
        if not tokens or not isinstance(tokens, list) or any(type(id) is not int for id in tokens):
            raise self._make_error(f"trainable_token_indices lists no tokens for {quote(module)}")
        return tokens

    def locate_base(self) -> str:
        """Return the path or URL of the model that the adapter was trained on.

        A path counts from the working folder, as in PEFT, or else from the adapter's. The config
        cannot lead to any other server than the Hub, nor a remote one to a local file.
        """
        name = self._get("base_model_name_or_path", str, "")
        if name and not is_url(name) and not is_url(self._folder.name):
            for path in (name, self._folder.path(name)):
                if os.path.isdir(path):
                    return path
        if _HUB_NAME.fullmatch(name):
            revision = quote_url(self._get("revision", str, ""), safe="", errors="replace")
            return f"hf://{name}@{revision}" if revision else f"hf://{name}"
        cause = f"its base model {quote(name)} is no folder here" if name else "it names no base"
        remedy = "give the base model as the source, and the adapter with --lora (lora=)"
        raise self._make_error(f"{cause}; {remedy}")

    def _get(self, key: str, kind: type, default: Any) -> Any:
        value = self._config.get(key)
        if value is not None and not isinstance(value, kind):
            raise self._make_error(f"{key} is {quote(value)}, not a {kind.__name__}")
        return default if value is None else value

    def _compile_patterns(self, key: str) -> list[tuple[re.Pattern[str], Any]]:
        """Each key is a regular expression for the last components of a module's name."""
        patterns = self._get(key, dict, {})
        try:
            return [(re.compile(rf"(.*\.)?({text})"), value) for text, value in patterns.items()]
        except (re.error, RecursionError, OverflowError) as error:
            raise self._make_error(f"a key of {key} is no regular expression: {error}") from None

    def _make_error(self, message: str) -> InvalidError:
        return InvalidError("adapter-valid", message, file=self.file)


def _look_up(patterns: list[tuple[re.Pattern[str], Any]], module: str, default: Any) -> Any:
    return next((value for pattern, value in patterns if pattern.fullmatch(module)), default)


def _explain_other_kind(config: Mapping[str, Any]) -> str | None:
    """Say why an adapter cannot be merged here, or return None if it can."""
    kind = config.get("peft_type")
    if kind is None and "lora_parameters" in config:
        return "it is an adapter of mlx_lm, and only PEFT's are merged here; use mlx_lm.fuse"
    if str(kind).upper() != "LORA":
        return f"its peft_type is {quote(kind)}, and only LORA is merged here; {_REMEDY}"
    for key, value in config.items():
        if value and _VARIANT_KEY.fullmatch(key) and key not in _MERGEABLE_VARIANTS:
            return f"it sets {quote(key)}, a variant of LoRA that is not merged here; {_REMEDY}"
    start = config.get("init_lora_weights")
    if str(start).lower().startswith(_STARTS_THAT_CHANGE_THE_BASE):
        return (
            f"its init_lora_weights is {quote(start)}, so it was trained on changed base weights; "
            "have PEFT save it as a plain LoRA (path_initial_model_for_weight_conversion), "
            f"or {_REMEDY}"
        )
    return None
