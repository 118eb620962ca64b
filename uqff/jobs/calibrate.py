"""`calibrate`, which runs a model on text and writes an importance matrix with sensitivities."""

import errno
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from uqff._version import __version__
from uqff.architectures.classifier import Classifier
from uqff.architectures.roles import Role
from uqff.core.model import Model
from uqff.core.plan import Outputs
from uqff.errors import ArgumentError, warn
from uqff.execution.execute import Running, execute
from uqff.execution.recipe import Inputs
from uqff.execution.workers import Progress, choose_thread_count
from uqff.formats.gguf.writing import plan_gguf_file
from uqff.formats.imatrix import Activations, lay_out_imatrix
from uqff.formats.safetensors.writing import PRODUCER
from uqff.formats.sensitivities import TIED_HEAD, lay_out_sensitivities
from uqff.gguf_mapping.names import name_gguf_key
from uqff.jobs.source import Adapters, JobConfig, JobSource, ModelRecipe, describe_source
from uqff.jobs.texts import DEFAULT_CONTEXT, Texts, check_counts, read_texts
from uqff.opening.models import Reading
from uqff.running import require_extra
from uqff.sources.plain import make_plain
from uqff.spelling import make_path

if TYPE_CHECKING:
    from uqff.running.calibration import Measurements

DEFAULT_TOKENS = 8192

# A GGUF may hold these matrices in pieces, which llama-quantize looks up by their own names.
_PIECES = {
    Role.QUERY_KEY_VALUE: (Role.QUERY, Role.KEY, Role.VALUE),
    Role.GATE_UP: (Role.GATE,),
    Role.SHARED_GATE_UP: (Role.SHARED_GATE,),
    Role.EXPERT_GATE_UP: (Role.EXPERT_GATE, Role.EXPERT_UP),
}


@dataclass(frozen=True, slots=True)
class IdleExperts:
    """The experts of one block that no token was routed to.

    Attributes:
        module: The name of the module that holds the block's experts.
        experts: The numbers of the idle ones.
        expert_count: How many experts the block has.
    """

    module: str
    experts: tuple[int, ...]
    expert_count: int


@dataclass(frozen=True, slots=True)
class CalibrateResult:
    """What `calibrate` did.

    Attributes:
        output: The file that was written.
        nbytes: Its size.
        tokens: How many tokens the model was run on.
        windows: How many windows they were cut into.
        layers: How many weights were measured. A stack of experts is one, and so is a tied head.
        idle_experts: The experts that saw no token. They are quantized without guidance.
    """

    output: str
    nbytes: int
    tokens: int
    windows: int
    layers: int
    idle_experts: tuple[IdleExperts, ...]


@dataclass(frozen=True, kw_only=True)
class CalibrateRecipe(ModelRecipe[CalibrateResult]):
    """Its `plan` runs the model, so unlike other recipes it suits no dry run and no cluster."""

    texts: Mapping[str, str]
    tokens: int | None
    context: int
    device: str | None
    labels: Mapping[str, str]
    threads: int | None = field(repr=False)
    progress: Progress | None = field(repr=False)

    @property
    def file(self) -> str:
        return self.output.name

    def plan(self, inputs: Inputs) -> tuple[Outputs, CalibrateResult]:
        from uqff.running.calibration import measure
        from uqff.running.network import Network, set_up_torch
        from uqff.running.texts.calibration import PASSAGES
        from uqff.running.windows import load_tokenizer, take_spread_windows

        model = make_plain(self.open_source(inputs))
        self._check_output(inputs)
        with set_up_torch(self.device, self.threads) as device, ExitStack() as stack:
            network = Network(model, device, stack)
            passages = self.texts.values() or PASSAGES
            wanted = self.tokens or DEFAULT_TOKENS
            windows = take_spread_windows(load_tokenizer(model), passages, self.context, wanted)
            token_count = sum(map(len, windows))
            if token_count < (self.tokens or 0):
                warn(f"the text has only {token_count:,} tokens; give more with --text (text=)")
            measured = measure(network, windows, self.progress)

        datasets = [Path(path).name for path in self.texts] or ["built-in"]
        entries = _name_entries(model, measured)
        metadata, views = lay_out_imatrix(entries, datasets, len(windows), self.context)
        own_keys, own_views = lay_out_sensitivities(measured.sensitivities, token_count)
        for key, value in own_keys.items():
            metadata.put(key, own_keys.types[key], value)
        for key, value in {PRODUCER: f"uqff {__version__}", **self.labels}.items():
            metadata.put(key, "str", value)
        file = plan_gguf_file(self.file, metadata, views | own_views)
        return Outputs([file]), CalibrateResult(
            output=str(self.output),
            nbytes=file.nbytes,
            tokens=token_count,
            windows=len(windows),
            layers=len(measured.sensitivities),
            idle_experts=_list_idle_experts(measured.activations),
        )

    def _check_output(self, inputs: Inputs) -> None:
        """Refuse now what would otherwise be refused after the model has run."""
        if self.output.is_dir():
            message = "this is a folder; name a file, such as imatrix.gguf"
            raise IsADirectoryError(errno.EISDIR, message, str(self.output))
        if not self.output.exists():
            return
        read = [*self.texts, *(source.name for source in inputs.sources)]
        if any(os.path.exists(path) and self.output.samefile(path) for path in read):
            raise ArgumentError(f"{self.output} is an input, and cannot be the output too")
        if not self.force:
            message = "it exists; --force (force=True) replaces it"
            raise FileExistsError(errno.EEXIST, message, str(self.output))


def _name_entries(model: Model, measured: "Measurements") -> dict[str, Activations]:
    """Give each weight's activations GGUF's name for it, or else its own key."""
    classifier = Classifier(model)
    activations = measured.activations
    is_tied = TIED_HEAD in activations and TIED_HEAD not in model.views
    entries: dict[str, Activations] = {}
    for name, entry in activations.items():
        place = classifier.find_place(name)
        if is_tied and place.role == Role.EMBEDDING:
            entry = activations[TIED_HEAD]  # Errors cost more in the head.
        for role in (place.role, *_PIECES.get(place.role, ())):
            key = name_gguf_key(place._replace(role=role))
            is_free = key is not None and f"{key}.weight" not in entries
            entries[f"{key}.weight" if is_free else name.removesuffix(".weight")] = entry
    return entries


def _list_idle_experts(activations: Mapping[str, Activations]) -> tuple[IdleExperts, ...]:
    blocks: dict[str, IdleExperts] = {}
    for name, (_, counts) in activations.items():
        module = name.removesuffix(".weight").rpartition(".")[0]
        if idle := tuple((counts[:, 0] == 0).nonzero()[0].tolist()):
            blocks.setdefault(module, IdleExperts(module, idle, len(counts)))
    return tuple(blocks.values())


def calibrate(
    source: JobSource,
    output: str | os.PathLike[str],
    *,
    text: Texts = (),
    tokens: int | None = None,
    context: int | None = None,
    device: str | None = None,
    lora: Adapters = (),
    config: JobConfig | None = None,
    labels: Mapping[str, str] | None = None,
    variant: str | None = None,
    allow_newer: bool = False,
    world_size: int | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
) -> CalibrateResult:
    """Run a model on text, and write down how much each of its weights matters.

    The file is an importance matrix that `quantize` and llama-quantize take. It also holds the
    sensitivities by which `quantize` fits a model into a size. This needs the extra `run`.

    Args:
        source: The model, in any form that `quantize` takes. It needs a config and a tokenizer.
        output: The file to write, such as `imatrix.gguf`.
        text: The path of a UTF-8 text file, or several. The default is a built-in text.
        tokens: How many tokens to run, in windows from all over the text. By default, up to 8,192.
        context: How many tokens a window has. The default is 512.
        device: Where torch computes, such as `"cuda"`. The default is the CPU.
        lora: PEFT adapters to merge into the source, each as `ADAPTER` or `ADAPTER:WEIGHT`.
        config: The model's config, if the source is a mapping of tensors.
        labels: Texts to store in the file's metadata, by their keys.
        variant: Which model to take from a source folder that holds several.
        allow_newer: Try a UQFF 1.x source that is newer than 1.2.
        world_size: How many ranks wrote the source, if it is a distributed checkpoint.
        force: Replace the file if it exists.
        threads: How many threads to use. The default is torch's.
        progress: Called now and then with the tokens that are done and the tokens in all.

    Returns:
        What was measured, and which experts saw no token.

    Raises:
        UqffError: The model is damaged, or transformers cannot run it with its own code.
        ValueError: An argument is wrong, such as a text that is empty or an unknown device.
        OSError: A file cannot be read or written, or it exists and `force` is not set.
        ModuleNotFoundError: torch or transformers is not installed.
    """
    check_counts(tokens, context)
    threads = None if threads is None else choose_thread_count(threads)
    recipe = CalibrateRecipe(
        **describe_source(source, config, lora),
        output=make_path(output),
        force=force,
        reading=Reading(variant, allow_newer, world_size),
        texts=read_texts(text),
        tokens=tokens,
        context=context or DEFAULT_CONTEXT,
        device=device,
        labels=dict(labels or {}),
        threads=threads,
        progress=progress,
    )
    require_extra("calibrating a model")
    return execute(recipe, Running(threads))
