"""Mapping every byte of safetensors, UQFF, GGUF and PyTorch files, for `inspect --bytes`.

Two things are done with each file. It is walked leniently, so that even a broken one is mapped as
far as it goes. And its model is opened as usual, which finds the faults to mark and tells which
tensor each array of a UQFF layer belongs to. Payloads are not read, apart from their first bytes.
"""

import bisect
import contextlib
import errno
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from uqff.core.model import Model
from uqff.core.view import Stored
from uqff.errors import ArgumentError, Finding, Findings, UqffError, quote
from uqff.formats.gguf.identity import is_gguf
from uqff.formats.pytorch import identity as torch_files
from uqff.formats.safetensors.index_file import INDEX
from uqff.jobs.bytemap.claims import Claim, Contents, tile_file
from uqff.jobs.bytemap.containers import list_container_claims
from uqff.jobs.bytemap.explaining import explain_byte
from uqff.jobs.bytemap.gguf import list_gguf_claims
from uqff.jobs.bytemap.pytorch import list_pytorch_claims
from uqff.jobs.bytemap.result import ByteMap, ByteSpan, FileMap
from uqff.opening.models import Reading, open_model
from uqff.quant.dense import DATA
from uqff.storage.folder import Folder
from uqff.storage.locating import locate
from uqff.storage.source import Source

_SUFFIXES = (".safetensors", ".uqff", ".gguf")


@dataclass(slots=True)
class _Survey:
    """What opening the models of a source has shown. Files go by their paths."""

    location: str
    opened: dict[str, None] = field(default_factory=dict)  # their names, in order
    findings: dict[Finding, None] = field(default_factory=dict)
    parts: dict[str, dict[tuple[int, int], Contents]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    with_records: set[str] = field(default_factory=set)

    def add_model(self, reading: Reading) -> None:
        """Open one model, and keep what it tells."""
        findings = Findings(collect=True)
        try:
            with open_model(self.location, reading, findings) as model:
                self.opened |= dict.fromkeys(model.folder.sources)
                if model.format == "uqff":
                    self._add_parts(model)
                elif model.format == "pytorch":
                    self._add_ranges(model)
        finally:
            self.findings |= dict.fromkeys(findings.found)

    def add_model_if_possible(self, reading: Reading) -> None:
        """Do as `add_model`, but take an error that stops the opening as one more finding."""
        findings = Findings(collect=True)
        with findings.guard():
            self.add_model(reading)
        self.findings |= dict.fromkeys(findings.found)

    def _add_parts(self, model: Model) -> None:
        if model.has_records:
            self.with_records.update(file.path for file in model.files)
        for name, view in model.views.items():
            for origin in view.origins():
                for part, span in origin.spans.items() if isinstance(origin, Stored) else ():
                    contents = Contents(name, origin.codec, origin.shape, part)
                    self.parts[span.source.name][span.offset, span.nbytes] = contents

    def _add_ranges(self, model: Model) -> None:
        """Keep those tensors of a PyTorch checkpoint whose bytes lie in the file as they are."""
        for name, view in model.views.items():
            if isinstance(view, Stored):
                source, offset, nbytes = view.main
                contents = Contents(name, view.codec, view.shape, DATA)
                self.parts[source.name].setdefault((offset, nbytes), contents)


def _is_tensor_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def _survey_files(
    survey: _Survey, folder: Folder, given: str | None, reading: Reading
) -> list[str]:
    """Open the models that the files to map belong to, and return the names of those files."""
    if given is not None and not (INDEX.fullmatch(given) or torch_files.INDEX.fullmatch(given)):
        survey.add_model_if_possible(reading)
        return [given]
    names = [name for name in folder.names() if _is_tensor_file(name) and folder.has(name)]
    if given is not None or reading.variant is not None or not names:
        survey.add_model(reading)  # an index, a variant or a web folder stands for one model
        return sorted(
            name
            for name in survey.opened
            if _is_tensor_file(name) or torch_files.may_hold_weights(name)
        )
    with contextlib.suppress(UqffError):  # the folder may hold several models
        survey.add_model(reading)
    for name in sorted(names, key=lambda name: name.lower().endswith(".safetensors")):
        if name not in survey.opened:
            survey.add_model_if_possible(replace(reading, variant=name))
    return names


def _find_span(spans: Sequence[ByteSpan], offset: int) -> int:
    """Return the number of the span that holds an offset. The end of the file is in the last."""
    return bisect.bisect_right(spans, offset, key=lambda span: span.offset) - 1


def _map_file(name: str, source: Source, survey: _Survey) -> tuple[FileMap, list[Claim]]:
    """Return a file's map, and the claim behind each of its spans."""
    if is_gguf(source):
        found = list_gguf_claims(source)
    elif torch_files.is_zip(source):
        found = list_pytorch_claims(source, survey.parts[source.name])
    else:
        may_hold_records = name.lower().endswith(".uqff") or source.name in survey.with_records
        found = list_container_claims(source, survey.parts[source.name], may_hold_records)
    tiles = tile_file(source, found)
    spans = [span for span, _ in tiles]
    findings = tuple(finding for finding in survey.findings if finding.file == source.name)
    for finding in findings:
        if finding.offset is not None and spans:
            number = _find_span(spans, finding.offset)
            spans[number] = replace(spans[number], faults=(*spans[number].faults, finding.rule))
    file_map = FileMap(name, found.format, source.size, tuple(spans), findings)
    return file_map, [claim for _, claim in tiles]


def _map_one_byte(folder: Folder, names: list[str], survey: _Survey, at: int) -> ByteMap:
    if len(names) > 1:
        raise ArgumentError(f"an offset belongs to one file; name one of {quote(names, 400)}")
    source = folder.open(names[0])
    if not 0 <= at < source.size:
        message = f"the offset {at:,} is outside {source.name}, which has {source.size:,} bytes"
        raise ArgumentError(message)
    file_map, claims = _map_file(names[0], source, survey)
    number = _find_span(file_map.spans, at)
    file_map = replace(file_map, spans=(file_map.spans[number],))
    return ByteMap(source.name, (file_map,), at, explain_byte(source, claims[number], at))


def map_bytes(
    source: str | os.PathLike[str], reading: Reading | None = None, at: int | None = None
) -> ByteMap:
    """Map every byte of a file, or of all the tensor files in a folder.

    Args:
        source: The path or URL of a file or a folder.
        reading: How to open its models. A variant limits the map to that model's files.
        at: An offset. Only its span is then returned, with what its byte means.

    Returns:
        The map. A broken file is mapped as far as it goes, and has its faults marked.

    Raises:
        ArgumentError: `at` is outside the file, or the source has several files.
        UqffError: The folder holds no tensor file, or no model of that variant.
        OSError: The source cannot be read.
    """
    survey = _Survey(os.fsdecode(source))
    folder, given = locate(survey.location, mapped=False)
    with contextlib.closing(folder):
        names = _survey_files(survey, folder, given, reading or Reading())
        if not names:
            raise FileNotFoundError(errno.ENOENT, "none of its tensor files is there", folder.name)
        if at is not None:
            return _map_one_byte(folder, names, survey, at)
        files = tuple(_map_file(name, folder.open(name), survey)[0] for name in names)
        return ByteMap(folder.path(given) if given else folder.name, files)
