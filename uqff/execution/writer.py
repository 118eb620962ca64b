"""`uqff.Writer`, which saves tensors one at a time, so that they never all need to be in memory.

Unlike a job, a writer cannot plan its files, since it does not know what is still to come. Each
shard is a `GrowingFile` in the staging folder, and gets its header when the `with` block ends.
"""

import contextlib
import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from uqff import limits
from uqff.core.plan import PartOf, stream_pieces
from uqff.core.view import Outline, View
from uqff.errors import ArgumentError, locate_errors
from uqff.execution.arguments import make_named_view
from uqff.execution.destinations import make_destination
from uqff.execution.one_pass import open_empty_staging, stage_files
from uqff.formats.safetensors.streaming import GrowingFile, estimate_header_nbytes
from uqff.formats.safetensors.writing import Entry
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import find_dtype
from uqff.storage.buffers import Bytes
from uqff.storage.staging import Staging


class Writer:
    """Write tensors one at a time to a .safetensors or .uqff file, or to shards beside it.

    Use it in one `with` block. The files appear when the block ends without an exception, and
    replace those of an earlier save to the same path. Otherwise nothing on the disk changes.

        with uqff.Writer("model.safetensors", max_shard_size="5GB") as writer:
            for name, tensor in produce_tensors():
                writer.add(name, tensor)

    Args:
        path: The file to write. Its suffix, .safetensors or .uqff, chooses the format.
        metadata: Strings to store in the header of each file.
        max_shard_size: The most that the tensors of one file may take, as bytes or as a text such
            as "5GB". A tensor is never split. By default a .safetensors file has no limit, and a
            .uqff file has the format's usual shard size.

    Raises:
        ArgumentError: The suffix or the size is not understood.
        TypeError: The metadata does not map strings to strings.
        OSError: On entering or leaving the block: another writer holds the path, a file that is
            no part of an earlier save is in the way, or writing failed.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_size: int | str | None = None,
    ) -> None:
        self._destination = make_destination(path, metadata, max_shard_size)
        self._may_shard = max_shard_size is not None or self._destination.stamped
        self._lock = threading.RLock()
        self._exit_stack = contextlib.ExitStack()
        self._stage: Staging | None = None  # It is set only within the `with` block.
        self._shards: list[GrowingFile] = []
        self._shapes: dict[str, Shape] = {}  # Those of all tensors so far.
        self._last_shard_nbytes: int | None = None  # Its tensors' size, or None if it has none.
        self._is_adding = False  # An iterator of chunks could call back into the writer.
        self._is_broken = False

    def __enter__(self) -> Self:
        if self._shards:
            raise ArgumentError("a Writer serves one `with` block; make another")
        with contextlib.ExitStack() as stack:
            stage = stack.enter_context(open_empty_staging(self._destination.path))
            self._begin_shard(stage)
            for entry in self._destination.make_opening_entries():
                self._shards[0].add(entry)
            self._stage = stage
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._lock, self._exit_stack:
            stage, self._stage = self._stage, None
            if kind is None and stage is not None:
                self._publish(stage)

    def add(self, name: str, tensor: Any) -> None:
        """Write one tensor. Its memory may be changed or freed as soon as this returns.

        If this raises, the tensor is left out, and the caller may go on with others.

        Args:
            name: The tensor's name. In a .uqff file, each `KEY.weight` becomes a layer.
            tensor: A numpy array, a torch tensor or a `uqff.Tensor`. Only a layer of a .uqff file
                may be quantized.

        Raises:
            ArgumentError: The name is taken or reserved, the file cannot hold such a tensor, or
                the writer is not inside its `with` block.
            TypeError: The name is no string, or the value is no tensor.
            UqffError: The tensor breaks a rule or a limit of the format.
            OSError: Writing failed.
        """
        self._add(name, make_named_view(tensor, name))

    def add_chunks(
        self, name: str, shape: Sequence[int], dtype: Any, chunks: Iterable[Any]
    ) -> None:
        """Write one tensor that is not quantized from runs of its rows, one run at a time.

        If this raises, the tensor is left out, and the caller may go on with others.

        Args:
            name: The tensor's name.
            shape: The shape of the whole tensor.
            dtype: Its element type, as a name such as "bf16" or as a numpy or torch dtype.
            chunks: Arrays or tensors that make up the whole when joined along the first axis.
                Each must have the dtype already.

        Raises:
            ArgumentError: The chunks do not add up to the shape and dtype, or as for `add`.
            TypeError: As for `add`.
            UqffError: As for `add`.
            OSError: Writing failed.
        """
        lengths = tuple(operator.index(length) for length in shape)
        whole = Outline(lengths, Dense(find_dtype(dtype)), None, name)
        is_negative = any(length < 0 for length in lengths)
        cause = "a length is negative" if is_negative else whole.codec.find_misfit(lengths)
        if cause:
            raise ArgumentError(f"{name!r} cannot have the shape {list(lengths)}: {cause}")
        self._add(name, whole, _stream_chunks(whole, chunks))

    def _add(self, name: str, view: View, payload: Iterable[Bytes] | None = None) -> None:
        """Write a tensor, taking its bytes from `payload` if the view is only an outline."""
        with self._lock, locate_errors(str(self._destination.path), name):
            if self._stage is None or self._is_adding:
                raise ArgumentError(
                    "a Writer takes tensors only inside its `with` block, and one after the other"
                )
            self._check_not_broken()
            self._stage.check_ours()
            entries = self._destination.make_entries(name, view, self._shapes)
            nbytes = sum(entry.nbytes for entry in entries)
            if not self._has_room(entries, nbytes):
                self._begin_shard(self._stage)
            self._append_entries(entries, payload)
            self._shapes[name] = view.shape
            self._last_shard_nbytes = (self._last_shard_nbytes or 0) + nbytes

    def _append_entries(self, entries: Sequence[Entry], payload: Iterable[Bytes] | None) -> None:
        """Add a tensor's entries to the last shard: all of them, or none."""
        shard = self._shards[-1]
        sizes_before = shard.sizes
        try:
            self._is_adding = True
            for entry in entries:
                # A UQFF layer has small entries of constants beside the one with its values.
                holds_values = isinstance(entry.pieces[0], PartOf)
                shard.add(entry, payload if holds_values else None)
        except BaseException:
            shard.undo(sizes_before)  # The caller may catch the error and go on.
            raise
        finally:
            self._is_adding = False

    def _has_room(self, entries: Sequence[Entry], nbytes: int) -> bool:
        """Return whether a tensor still fits in the last shard. The first one always does."""
        if self._last_shard_nbytes is None or not self._may_shard:
            return True
        if self._last_shard_nbytes + nbytes > self._destination.max_shard_nbytes:
            return False
        stamped = self._destination.stamped
        header_growth = sum(estimate_header_nbytes(entry, stamped) for entry in entries)
        return self._shards[-1].sizes.header + header_growth <= limits.HUB_HEADER_NBYTES

    def _begin_shard(self, stage: Staging) -> None:
        limits.SHARD_COUNT.check(len(self._shards) + 1)
        # Settling the last shard cannot be undone if it fails half-way, so the flag then stays.
        self._is_broken = True
        if self._shards:
            self._shards[-1].settle()
        path = stage.path / f"{stage.run_id}-{len(self._shards)}.part"
        metadata = self._destination.make_metadata(1)  # The real count is known only at the end.
        self._shards.append(GrowingFile(path, metadata, stamped=self._destination.stamped))
        self._last_shard_nbytes = None
        self._is_broken = False

    def _check_not_broken(self) -> None:
        """Refuse a caller who has caught a failure that cannot be undone, and has gone on."""
        if self._is_broken:
            raise ArgumentError(
                f"a shard of {self._destination.path} could not be finished, so nothing is saved"
            )

    def _publish(self, stage: Staging) -> None:
        self._check_not_broken()
        stage.check_ours()
        destination = self._destination
        shards = self._shards
        if self._last_shard_nbytes is None and len(shards) > 1:
            shards = shards[:-1]  # The last one was begun for a tensor that then failed.
        else:
            shards[-1].settle()

        stale = destination.find_replaced_files(len(shards))
        moves = {}
        for shard, name in zip(shards, destination.name_shards(len(shards)), strict=True):
            shard.seal(destination.make_metadata(len(shards)))
            moves[shard.path.name] = name
        total_nbytes = sum(shard.nbytes for shard in shards)
        index = destination.plan_index([shard.names for shard in shards], total_nbytes)
        moves |= stage_files(index, stage)
        stage.publish(moves, stale)


def _stream_chunks(whole: View, chunks: Iterable[Any]) -> Iterator[Bytes]:
    """Yield the bytes of a caller's chunks, and check that they add up to the whole tensor."""
    expected_rows = _count_rows(whole)
    rows = 0
    for chunk in chunks:
        view = make_named_view(chunk, str(whole.name))
        _check_chunk(view, whole)
        rows += _count_rows(view)
        if rows > expected_rows:
            raise ArgumentError(
                f"{whole.name!r} has {expected_rows:,} rows, and its chunks have more"
            )
        yield from stream_pieces([PartOf(view, DATA)])
        del chunk, view  # Otherwise this chunk would still be in memory while the next is made.
    if rows < expected_rows and whole.size:
        raise ArgumentError(
            f"{whole.name!r} has {expected_rows:,} rows, and its chunks have only {rows:,}"
        )


def _count_rows(view: View) -> int:
    return view.shape[0] if view.shape else 1  # A scalar counts as one row.


def _check_chunk(chunk: View, whole: View) -> None:
    has_same_rows = len(chunk.shape) == len(whole.shape) and chunk.shape[1:] == whole.shape[1:]
    if chunk.codec.name != whole.codec.name or not has_same_rows:
        raise ArgumentError(
            f"a chunk of {chunk.codec.name} {list(chunk.shape)} is no run of rows of "
            f"{whole.name!r}, which is {whole.codec.name} {list(whole.shape)}"
        )
