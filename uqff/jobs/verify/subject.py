"""What the checks of `verify` share: the model, and what is already known to be wrong with it.

A check looks here before it reports, so that one fault leads to one finding.
"""

from collections.abc import Sequence
from dataclasses import replace

from uqff.architectures.classifier import Classifier
from uqff.core.model import Model
from uqff.errors import Finding, Findings, UqffError, quote
from uqff.formats.safetensors.reading import Container, read_container
from uqff.formats.uqff1.writing import RESIDUAL
from uqff.sources.plain import decode_checkpoint

FLOOD = 12
"""More findings of one kind than this have a single cause, such as another model's config.

One block of a model has about this many tensors.
"""

# An error under one of these rules means that a part of the model is absent.
_GAP_RULES = ("shards-complete", "records-contiguous")
# Opening reports these for each tensor of a file that is lost, cut short, stale or there twice.
_FLOODING_RULES = ("dcp-complete", "data-in-bounds", "index-matches", "names-unique")


class Subject:
    """One opened model that is being verified.

    Args:
        model: The model, as far as it could be opened.
        findings: What opening it has found. The checks add to this.

    Attributes:
        classifier: Tells the role of a tensor from the name that it has in the files.
        containers: The headers of its safetensors containers. A GGUF has none.
        is_whole: False if a file is lost. It is then no news that some tensors are missing.
        digests: The recorded SHA-256 of each entry, by the names of its file and of the entry.
            `check_headers` fills this in.
        expected: The tensors that config.json calls for. `check_config` fills this in.
        gains: Those expected tensors that a norm multiplies by just as they are stored.
    """

    def __init__(self, model: Model, findings: Findings) -> None:
        self.model = model
        self.findings = findings
        self.classifier = Classifier(model)
        self.containers = _read_containers(model)
        self.is_whole = _has_all_files(model, findings.errors)
        self.digests: dict[tuple[str, str], str] = {}
        self.expected: frozenset[str] = frozenset()
        self.gains: frozenset[str] = frozenset()
        self._opened_with_errors = bool(findings.errors)
        self._folded: list[Finding] = []  # The findings that `report` has replaced with a count.
        for rule in _FLOODING_RULES:
            self._fold_earlier_findings(rule)

    @property
    def shards(self) -> list[Container]:
        """The containers other than the residual."""
        return [container for container in self.containers if container.name != RESIDUAL]

    @property
    def faulty(self) -> set[str]:
        """The names of the tensors that have an error already."""
        return {
            finding.tensor
            for finding in (*self.findings.found, *self._folded)
            if finding.tensor is not None and finding.severity == "error"
        }

    def decode(self) -> Model | None:
        """Return the model in the Hugging Face layout.

        The result is None if the faults that opening has found leave too little for that.
        """
        if not self.model.files:
            return None
        try:
            return decode_checkpoint(self.model)
        except UqffError:
            if self._opened_with_errors:
                return None
            raise

    def find_tensor(self, entry: str) -> str:
        """Return the name of the tensor that an entry of a file is a part of."""
        stem = entry.rpartition(".")[0]
        is_part_of_layer = self.model.format == "uqff" and stem.endswith(".weight")
        return stem if is_part_of_layer else entry

    def report(self, alike: Sequence[Finding], limit: int = FLOOD) -> None:
        """Add findings of one kind.

        More than `limit` of them are folded into one, which names the first and counts the rest.
        """
        if len(alike) <= limit:
            self.findings.found += alike
            return
        self._folded += alike
        first, last = alike[0], alike[-1]
        rest = f"{len(alike) - 1:,} more, up to {quote(last.tensor)}"
        self.findings.found.append(replace(first, message=f"{first.message} (likewise {rest})"))

    def _fold_earlier_findings(self, rule: str) -> None:
        """Take out what opening has found about single tensors under a rule, and report it anew."""
        alike, others = [], []
        for finding in self.findings.found:
            if finding.rule == rule and finding.tensor is not None:
                alike.append(finding)
            else:
                others.append(finding)
        self.findings.found = others
        self.report(alike)


def _read_containers(model: Model) -> list[Container]:
    if model.format in ("gguf", "pytorch"):
        return []
    return [read_container(model.folder.open(file.name), file.name) for file in model.files]


def _has_all_files(model: Model, opening_errors: Sequence[UqffError]) -> bool:
    """Tell whether every file with tensors was there, and had a header that could be read."""
    opened = {file.path for file in model.files}
    for error in opening_errors:
        is_about_unread_file = error.file not in opened and not str(error.file).endswith(".json")
        if error.rule in _GAP_RULES or is_about_unread_file:
            return False
    return bool(opened)
