"""What the checks share: the model, and what is known to be wrong with it, so that one fault is reported once."""

from collections.abc import Sequence
from dataclasses import replace

from uqff.architectures.classifier import Classifier
from uqff.core.model import Model
from uqff.errors import Finding, Findings, UqffError, quote
from uqff.formats.safetensors.reading import Container, read_container
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.sources.plain import decode_checkpoint

FLOOD = 12
"""More findings of one kind than this have one cause, such as another model's config. A block has about as many."""

_GAPS = ("shards-complete", "records-contiguous")
# Opening reports these for each tensor of a file that is lost, cut short, stale or there twice.
_FLOODING = ("dcp-complete", "data-in-bounds", "index-matches", "names-unique")


class Subject:
    def __init__(self, model: Model, findings: Findings) -> None:
        self.model, self.findings = model, findings
        self.classifier = Classifier(model)  # for the names that the files have
        self.containers: list[Container] = []
        if model.format != "gguf":
            self.containers = [
                read_container(model.folder.open(file.name), file.name) for file in model.files
            ]
        self.digests: dict[tuple[str, str], str] = {}  # by the file's name and the entry's
        self.expected: frozenset[str] = frozenset()  # the tensors that config.json calls for
        self.gains: frozenset[str] = (
            frozenset()
        )  # those of them that a norm multiplies by as they are stored
        # After a file is lost, that its tensors are missing is no news.
        held = {file.path for file in model.files}
        self.is_whole = bool(model.files) and not any(
            error.rule in _GAPS or not (error.file in held or str(error.file).endswith(".json"))
            for error in findings.errors
        )
        self._opened_with_errors = bool(findings.errors)
        self._folded: list[Finding] = []
        for rule in _FLOODING:
            alike = [f for f in findings.found if f.rule == rule and f.tensor is not None]
            findings.found = [f for f in findings.found if f.rule != rule or f.tensor is None]
            self.report(alike)

    def decode(self) -> Model | None:
        """The Hugging Face layout, or None if the faults that opening has found leave too little for one."""
        try:
            return decode_checkpoint(self.model) if self.model.files else None
        except UqffError:
            if self._opened_with_errors:
                return None
            raise

    @property
    def shards(self) -> list[Container]:
        return [container for container in self.containers if container.name != RESIDUAL]

    @property
    def faulty(self) -> set[str]:
        """The tensors that have an error already."""
        return {
            f.tensor
            for f in (*self.findings.found, *self._folded)
            if f.tensor is not None and f.severity == "error"
        }

    def tensor_of(self, entry: str) -> str:
        """The tensor that an entry of a file is a part of."""
        stem = entry.rpartition(".")[0]
        return stem if self.model.format == "uqff" and stem.endswith(".weight") else entry

    def report(self, alike: Sequence[Finding], limit: int = FLOOD) -> None:
        """Add findings of one kind. More than `limit` become one, which names the first and counts the rest."""
        if len(alike) > limit:
            self._folded += alike
            rest = f"{len(alike) - 1:,} more, up to {quote(alike[-1].tensor)}"
            alike = [replace(alike[0], message=f"{alike[0].message} (likewise {rest})")]
        self.findings.found += alike
