"""Records a function's CUDA kernels once, and replays them with one launch.

A head's step is hundreds of small kernels. Launching them from Python takes far longer than the GPU needs to run them.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from ssd_lightning.errors import UserError, describe
from ssd_lightning.hardware import is_out_of_memory

T = TypeVar("T")
U = TypeVar("U")

_STREAMS = 16


@dataclass
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class CudaGraphs:
    """Holds a graph for each function and each shape of its inputs. The graphs share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams = [torch.cuda.Stream(device) for _ in range(_STREAMS)]
        self._recording_stream = torch.cuda.Stream(device)
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._waits: dict[Hashable, bool] = {}
        self.is_recording = False

    def __len__(self) -> int:
        return len(self._recordings)

    def run(
        self, key: Hashable, function: Callable[[T], U], inputs: T, generators: Sequence[torch.Generator] = ()
    ) -> U:
        """Returns `function(inputs)`, whose tensors the next call may overwrite.

        The first call under a key runs the function as it is, so that libraries can set themselves up. If it waited for
        the device it can never be recorded, and later calls do the same.

        Args:
            key: Stands for the function, and for all that it depends on but the tensors in `inputs`.
            generators: The random number generators that it draws from, beside the default one.
        """
        with _recordable_modes():
            if key not in self._waits:
                self._make_room()
                with _noticing_waits() as waits:
                    outputs = function(inputs)
                self._waits[key] = bool(waits)
                return outputs
            if self._waits[key]:
                return function(inputs)
            tensors = tensors_in(inputs)
            shapes = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
            if (recording := self._recordings.get((key, shapes))) is None:
                recording = self._recordings[key, shapes] = self._record(function, inputs, generators)
            torch._foreach_copy_(recording.inputs, tensors)
            recording.graph.replay()
            return recording.outputs

    def side_by_side(self, jobs: Sequence[T]) -> Iterator[T]:
        """Gives the jobs in turn, each with a CUDA stream of its own, so that their small kernels run at once."""
        main, streams = torch.cuda.current_stream(), self._streams[: len(jobs)]
        for stream in streams:
            stream.wait_stream(main)
        try:
            for job, stream in zip(jobs, cycle(streams)):
                with torch.cuda.stream(stream):
                    yield job
        finally:
            for stream in streams:
                main.wait_stream(stream)

    def _record(self, function: Callable[[T], Any], inputs: T, generators: Sequence[torch.Generator]) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        inputs = apply_to_collection(inputs, Tensor, torch.clone)
        if torch.__version__ < "2.14":  # later versions find them on their own
            for generator in generators:
                graph.register_generator_state(generator)
        collecting = gc.isenabled()
        gc.disable()  # freeing another graph in the middle of a recording would spoil it
        self.is_recording = True
        try:
            # "thread_local", because a loader's thread pins memory meanwhile.
            with torch.cuda.graph(graph, self._pool, self._recording_stream, capture_error_mode="thread_local"):
                outputs = function(inputs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise _capture_error(error) from error
        finally:
            self.is_recording = False
            if collecting:
                gc.enable()
        return _Recording(graph, tensors_in(inputs), outputs)

    def _make_room(self) -> None:
        """Drops the graphs if memory is short, since an unrecorded call cannot use theirs. They are recorded again."""
        free, _ = torch.cuda.mem_get_info(self._device)
        if self._recordings and free < torch.cuda.memory_reserved(self._device):
            self._recordings.clear()
            self._pool = torch.cuda.graph_pool_handle()


def _capture_error(cause: Exception) -> UserError:
    """Returns the error for a step that runs operation by operation, but fails while it is being recorded."""
    return UserError(
        f"A step could not be captured as a CUDA graph ({describe(cause)}): "
        "add cuda_graphs=false, which is slower and gives the same results."
    )


def tensors_in(structure: Any) -> list[Tensor]:
    """Returns the tensors in nested tuples, dicts and dataclasses, in a fixed order."""
    if isinstance(structure, Tensor):
        return [structure]
    if isinstance(structure, dict) or hasattr(structure, "__dataclass_fields__"):
        structure = tuple((structure if isinstance(structure, dict) else vars(structure)).values())
    return [tensor for part in structure for tensor in tensors_in(part)] if isinstance(structure, tuple) else []


@contextmanager
def _recordable_modes() -> Iterator[None]:
    """Turns off inference mode, which a graph's tensors outlive, and autocast's cache: a graph casts for itself."""
    gradients = torch.is_grad_enabled()
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(gradients):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


@contextmanager
def _noticing_waits() -> Iterator[list[str]]:
    """Yields a list that, on exit, names each line at which the host waited for the device."""
    waits: list[str] = []
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for warning in caught:
        if "synchronizing CUDA operation" in str(warning.message):
            waits.append(f"{warning.filename}:{warning.lineno}")
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    if waits:
        warnings.warn(f"Steps are slower, because {waits[0]} waits for the GPU, so no CUDA graph fits.", stacklevel=1)
