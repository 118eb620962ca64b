"""`uqff.Writer`."""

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
from uqff.execution.destinations import destination, fill_all, named_view, staged
from uqff.formats.safetensors.streaming import GrowingFile, estimate_header_nbytes
from uqff.formats.safetensors.writing import Entry
from uqff.quant.codec import Shape
from uqff.quant.dense import DATA, Dense
from uqff.quant.dtypes import find_dtype
from uqff.storage.buffers import Bytes
from uqff.storage.staging import Staging

HUB_HEADER_NBYTES = 24_000_000  # huggingface_hub reads no header above 25 MB


def _stream(whole: View, chunks: Iterable[Any]) -> Iterator[Bytes]:
    rows, wanted = 0, whole.shape[0] if whole.shape else 1
    for chunk in chunks:
        view = named_view(chunk, str(whole.name))
        if (view.codec.name, len(view.shape), view.shape[1:]) != (
            whole.codec.name,
            len(whole.shape),
            whole.shape[1:],
        ):
            found, expected = (f"{each.codec.name} {list(each.shape)}" for each in (view, whole))
            raise ArgumentError(
                f"a chunk of {found} is no run of rows of {whole.name!r}, which is {expected}"
            )
        rows += view.shape[0] if view.shape else 1
        if rows > wanted:
            raise ArgumentError(f"{whole.name!r} has {wanted:,} rows, and its chunks have more")
        yield from stream_pieces([PartOf(view, DATA)])
        del chunk, view  # so that two chunks are never alive at once
    if rows < wanted and whole.size:
        raise ArgumentError(
            f"{whole.name!r} has {wanted:,} rows, and its chunks have only {rows:,}"
        )


class Writer:
    """Writes tensors one at a time to a .safetensors or .uqff file, or above `max_shard_size` to shards beside it.

    Use it in a `with` block. The files appear, and replace an earlier save, when the block ends without an exception.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        metadata: Mapping[str, str] | None = None,
        max_shard_size: int | str | None = None,
    ) -> None:
        self._target = destination(path, metadata, max_shard_size)
        self._sharded = max_shard_size is not None or self._target.stamped
        self._lock = threading.RLock()
        self._adding = False
        self._stack = contextlib.ExitStack()
        self._stage: Staging | None = None
        self._shards: list[GrowingFile] = []
        self._shapes: dict[str, Shape] = {}
        self._used: int | None = (
            None  # tensor bytes in the last shard, or None while it has no tensor
        )
        self._broken = False

    def __enter__(self) -> Self:
        if self._shards:
            raise ArgumentError("a Writer serves one `with` block; make another")
        with contextlib.ExitStack() as stack:
            stage = stack.enter_context(staged(self._target.path))
            self._begin_shard(stage)
            for entry in self._target.opening_entries():
                self._shards[0].add(entry)
            self._stage, self._stack = stage, stack.pop_all()
        return self

    def add(self, name: str, tensor: Any) -> None:
        """Write an array, a torch tensor or a `Tensor`. Its memory is the caller's again when this returns."""
        self._add(name, named_view(tensor, name))

    def add_chunks(
        self, name: str, shape: Sequence[int], dtype: Any, chunks: Iterable[Any]
    ) -> None:
        """Write one dense tensor from runs of its rows, in order. Each must have the dtype already."""
        view = Outline(tuple(map(operator.index, shape)), Dense(find_dtype(dtype)), None, name)
        if (
            cause := "a length is negative"
            if min(view.shape, default=0) < 0
            else view.codec.find_misfit(view.shape)
        ):
            raise ArgumentError(f"{name!r} cannot have the shape {list(view.shape)}: {cause}")
        self._add(name, view, _stream(view, chunks))

    def _begin_shard(self, stage: Staging) -> None:
        limits.SHARD_COUNT.check(len(self._shards) + 1)
        self._broken = True  # until the last shard is settled; half of that cannot be undone
        if self._shards:
            self._shards[-1].settle()
        path = stage.path / f"{len(self._shards)}.part"
        self._shards.append(
            GrowingFile(path, self._target.metadata(1), stamped=self._target.stamped)
        )
        self._used, self._broken = None, False

    def _fits(self, entries: Sequence[Entry], nbytes: int) -> bool:
        if self._used is None or not self._sharded:
            return True
        header = self._shards[-1].sizes.header + sum(
            estimate_header_nbytes(entry, self._target.stamped) for entry in entries
        )
        return self._used + nbytes <= self._target.limit and header <= HUB_HEADER_NBYTES

    def _check_sound(self) -> None:
        if self._broken:
            raise ArgumentError(
                f"a shard of {self._target.path} could not be finished, so nothing is saved"
            )

    def _add(self, name: str, view: View, chunks: Iterable[Bytes] | None = None) -> None:
        with self._lock, locate_errors(str(self._target.path), name):
            if self._stage is None or self._adding:
                raise ArgumentError(
                    "a Writer takes tensors only inside its `with` block, and one after the other"
                )
            self._check_sound()
            entries = self._target.entries(name, view, self._shapes)
            nbytes = sum(entry.nbytes for entry in entries)
            if not self._fits(entries, nbytes):
                self._begin_shard(self._stage)
            shard, before = self._shards[-1], self._shards[-1].sizes
            try:
                self._adding = True
                for entry in entries:
                    shard.add(entry, chunks if isinstance(entry.pieces[0], PartOf) else None)
            except BaseException:
                shard.undo(before)  # the caller may catch this and go on
                raise
            finally:
                self._adding = False
            self._shapes[name], self._used = view.shape, (self._used or 0) + nbytes

    def _publish(self, stage: Staging) -> None:
        self._check_sound()
        shards, target = self._shards, self._target
        if self._used is None and len(shards) > 1:  # begun for a tensor that then failed
            shards = shards[:-1]
        else:
            shards[-1].settle()
        stale = target.replaced(len(shards))
        for shard in shards:
            shard.seal(target.metadata(len(shards)))
        moves = {
            shard.path.name: name
            for shard, name in zip(shards, target.names(len(shards)), strict=True)
        }
        index = target.index(
            [shard.names for shard in shards], sum(shard.nbytes for shard in shards)
        )
        stage.publish(moves | fill_all(index, stage), stale)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._lock, self._stack:
            stage, self._stage = self._stage, None
            if kind is None and stage is not None:
                self._publish(stage)
