"""The backend "pslite": a process group whose operations are those of a communicator.

PyTorch's C++ code calls the methods in camel case, and some of the collectives.
"""
# One method stands for all of PyTorch's overloads, which name their tensors differently.
# mypy: disable-error-code="override"

import contextlib
import functools
import sys
import traceback
from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import pslite
from pslite._communicator import ANY_MEMBER, Kind
from pslite._ticket import new_ticket
from pslite.torch._job import Job
from pslite.torch._operands import Operands, Options, assign, equal_parts, parts_by_rows
from pslite.torch._untraced import untraced
from pslite.torch._work import MessageWork, Work, held_by_pytorch

NAME = "pslite"
_DEVICES = ["cpu", "cuda"]
_NO_OPTIONS = Options((), {})


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=_DEVICES)


def _create(group: Any, settings: object) -> "ProcessGroup":
    """Creates a group, with the program's `pg_options` as its `settings`. A subgroup shares the job
    of the default group. If that has another backend, the subgroup starts a job of its own."""
    ranks = list(group.global_ranks_in_group or range(group.group_size))
    given = settings if isinstance(settings, Mapping) else {}
    if isinstance(world := dist.group.WORLD, ProcessGroup):
        if given:
            raise ValueError("a subgroup has the settings of init_process_group, and no pg_options")
        job = world._job
    else:
        job = Job(group.store, group.group_rank, ranks, group.timeout.total_seconds(), given)
    _route_all_gather_out()
    return ProcessGroup(job, group.store, group.group_rank, ranks, group.timeout)


@functools.cache
def _route_all_gather_out() -> object:
    """One functional collective, which torch.compile uses, cannot call a group that is written in
    Python. This gives it a kernel that calls any group. The cache keeps the kernel alive."""
    c10d: Any = torch._C._distributed_c10d

    def all_gather(part: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
        group = c10d._resolve_process_group(group) if isinstance(group, str) else group
        c10d._register_work(out, group._allgather_base(out, part))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in _DEVICES:
        library.impl("all_gather_into_tensor_out", all_gather, device.upper())
    return library


def _one(given: Any) -> Any:
    """PyTorch wraps a tensor in a list, a relic of one process with several GPUs."""
    if isinstance(given, Tensor):
        return given
    if len(given) != 1:
        raise ValueError(f"pslite takes one tensor for each rank, not {len(given)}")
    return given[0]


def _each(given: Any) -> list[Tensor]:
    """Returns the tensor for each rank, from a list that may be wrapped in another."""
    return list(_one(given) if given and not isinstance(given[0], Tensor) else given)


def _is_called_by_join() -> bool:
    """Under join(), DDP counts the active ranks in each step, and gives the handle to C++."""
    calls = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "notify_join_context" for frame, _ in calls)


@untraced
class ProcessGroup(dist.ProcessGroup):
    """PyTorch keeps one backend for each type of device in a group. This class is both the group
    and its backend."""

    supports_splitting = supports_coalescing = supports_time_estimate = supports_shrinking = False

    def __init__(
        self, job: Job, store: Any, rank: int, ranks: list[int], timeout: timedelta
    ) -> None:
        super().__init__(rank, len(ranks))  # type: ignore[call-arg, arg-type, unused-ignore]
        self._job, self._store, self._rank, self._ranks = job, store, rank, ranks
        self._communicator = job.open(ranks)
        self._reword = functools.partial(job.in_global_ranks, ranks)
        self._name = ""
        self.options = SimpleNamespace(backend=NAME, _timeout=timeout)
        # The collectives that have not completed, oldest first.
        self._unfinished: dict[Work, None] = {}
        self._coalesced: list[Work] | None = None
        job.node._before_finish_at_exit.append(self.shutdown)

    # What PyTorch asks of a group and of its backend

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """It is empty until PyTorch has finished making the group. Otherwise new versions would
        attach their flight recorder, which fails without a backend in C++."""
        is_made = self in dist.distributed_c10d._world.pg_map
        return [torch.device(device) for device in _DEVICES if is_made]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        """Lets the collectives in flight complete, because other ranks may be waiting for them."""
        with contextlib.suppress(pslite.Error):
            self._join(list(self._unfinished), []).wait()
        self._close(waits_for_others=True)

    def abort(self) -> None:
        self._close(waits_for_others=False)

    def _close(self, waits_for_others: bool) -> None:
        with contextlib.suppress(ValueError):
            self._job.node._before_finish_at_exit.remove(self.shutdown)
        self._job.close(self._communicator, waits_for_others)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return self._join(works, [])

    # Issuing

    def _issue(
        self, kind: Kind, operands: Operands, peer: int, deadline: float, tag: int = 0
    ) -> pslite.Ticket[Any]:
        """The result of a receive's ticket is a tensor with the sender's rank."""
        sender = torch.empty((), dtype=torch.int32, device="cpu") if kind is Kind.RECEIVE else None
        communicator = self._communicator
        ticket = new_ticket(communicator._context, (operands.owners, sender), sender, None)
        try:
            communicator._issue(
                ticket,
                kind,
                operands.options.reduction,
                operands.type_name(),
                operands.inputs,
                operands.outputs,
                peer,
                tag,
                0 if sender is None else sender.data_ptr(),
                deadline,
                operands.stream(),
            )
        except pslite.Error as error:
            # The library refuses inputs that overlap outputs, but gloo accepts some of them.
            if error.status == "INVALID" and operands.copy_inputs():
                return self._issue(kind, operands, peer, deadline, tag)
            raise pslite.Error(self._reword(str(error)), error.status) from None
        return ticket

    def _start(self, kind: Kind, operands: Operands, results: list[Tensor]) -> Work:
        for earlier in list(self._unfinished):
            if not earlier.is_completed():
                break
        options = operands.options
        deadline = options.timeout or self.options._timeout.total_seconds()
        ticket = self._issue(kind, operands, options.root, deadline)
        return self._track(Work(self._reword, [ticket], results, operands.steps))

    def _track(self, work: Work) -> Work:
        """Makes a barrier wait for the work, so that its steps run even if the program drops it."""
        work.unfinished = self._unfinished
        self._unfinished[work] = None
        return self._coalesce(work)

    def _coalesce(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _join(self, works: list[Work], results: list[Tensor]) -> Work:
        tickets = [ticket for work in works for ticket in work.tickets]
        return Work(self._reword, tickets, results, [work.wait for work in works])

    # Collectives

    def barrier(self, *arguments: Any, **keywords: Any) -> Work:
        """As on gloo, the barrier also waits for the collectives that were started before it."""
        barrier = self._start(Kind.BARRIER, Operands(Options(arguments, keywords)), [])
        works = list(self._unfinished)
        return barrier if works == [barrier] else self._join([*works, barrier], [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.barrier(timeout).wait()

    def broadcast(self, tensors: Any, *arguments: Any, **keywords: Any) -> Work:
        tensor, operands = _one(tensors), Operands(Options(arguments, keywords))
        if operands.options.root == self._rank:
            return self._start(Kind.BROADCAST, operands.read(tensor), [tensor])
        return self._start(Kind.BROADCAST, operands.write(tensor), [tensor])

    def allreduce(self, tensors: Any, *arguments: Any, **keywords: Any) -> Any:
        tensor, options = _one(tensors), Options(arguments, keywords)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, options)
        work = self._start(Kind.ALL_REDUCE, Operands(options).read(tensor).write(tensor), [tensor])
        if tensor.numel() == 1 and options.is_async and _is_called_by_join():
            return held_by_pytorch(work)
        return work

    def _allreduce_sparse(self, tensor: Tensor, options: Options) -> Work:
        """Gathers every rank's entries, and adds them up. It blocks until it knows their counts."""
        if options.reduction != _NO_OPTIONS.reduction or options.factor is not None:
            raise ValueError("sparse tensors can only be summed")
        own = tensor.detach().coalesce()
        indices, values = own.indices().T, own.values()
        form = hash((own.sparse_dim(), *own.shape))
        described = torch.tensor([len(values), form], device="cpu")
        all_described = described.new_empty(len(self._ranks), 2)
        self._allgather_base(all_described, described).wait()
        counts, forms = all_described.T.tolist()
        for rank, other in zip(self._ranks, forms, strict=True):
            if other != form:
                raise ValueError(f"the sparse tensor of rank {rank} has another shape")
        wholes = [part.new_empty(sum(counts), *part.shape[1:]) for part in (indices, values)]
        works = [
            self.allgather(whole.split(counts), part)
            for whole, part in zip(wholes, (indices, values), strict=True)
        ]

        def add_up() -> None:
            entries = torch.sparse_coo_tensor(
                wholes[0].T, wholes[1], own.shape, device=own.device, check_invariants=False
            )
            assign(tensor, entries.coalesce())

        return self._track(Work(self._reword, self._join(works, []).tickets, [tensor], [add_up]))

    def reduce(self, tensors: Any, *arguments: Any, **keywords: Any) -> Work:
        tensor = _one(tensors)
        operands = Operands(Options(arguments, keywords)).read(tensor)
        if operands.options.root == self._rank:
            operands.write(tensor)
        return self._start(Kind.REDUCE, operands, [tensor])

    def allgather(self, outputs: Any, tensors: Any, *arguments: Any, **keywords: Any) -> Work:
        parts, operands = _each(outputs), Operands(Options(arguments, keywords))
        return self._start(Kind.ALL_GATHER, operands.read(_one(tensors)).write_each(parts), parts)

    def _allgather_base(self, whole: Tensor, part: Tensor, opts: Any = None) -> Work:
        parts = equal_parts(whole, part, len(self._ranks))
        operands = Operands(Options((opts,), {})).read(part).write(whole, parts)
        return self._start(Kind.ALL_GATHER, operands, [whole])

    def reduce_scatter(self, tensors: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Work:
        part = _one(tensors)
        operands = Operands(Options(arguments, keywords)).read_each(_each(inputs)).write(part)
        return self._start(Kind.REDUCE_SCATTER, operands, [part])

    def _reduce_scatter_base(self, part: Tensor, whole: Tensor, opts: Any = None) -> Work:
        parts = equal_parts(whole, part, len(self._ranks))
        operands = Operands(Options((opts,), {})).read(whole, parts).write(part)
        return self._start(Kind.REDUCE_SCATTER, operands, [part])

    def gather(self, outputs: Any, tensors: Any, *arguments: Any, **keywords: Any) -> Work:
        operands = Operands(Options(arguments, keywords)).read(_one(tensors))
        parts = _each(outputs) if operands.options.root == self._rank else []
        return self._start(Kind.GATHER, operands.write_each(parts), parts)

    def gather_single(self, whole: Tensor, part: Tensor, opts: Any = None) -> Work:
        operands = Operands(Options((opts,), {})).read(part)
        if operands.options.root == self._rank:
            operands.write(whole, equal_parts(whole, part, len(self._ranks)))
        return self._start(Kind.GATHER, operands, [whole])

    def scatter(self, tensors: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Work:
        part = _one(tensors)
        operands = Operands(Options(arguments, keywords)).write(part)
        parts = _each(inputs) if operands.options.root == self._rank else []
        return self._start(Kind.SCATTER, operands.read_each(parts), [part])

    def alltoall(self, outputs: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Work:
        operands = Operands(Options(arguments, keywords)).read_each(inputs).write_each(outputs)
        return self._start(Kind.ALL_TO_ALL, operands, list(outputs))

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *arguments: Any,
        **keywords: Any,
    ) -> Work:
        operands = Operands(Options(arguments, keywords))
        operands.read(input, parts_by_rows(input, input_split_sizes, len(self._ranks)))
        operands.write(output, parts_by_rows(output, output_split_sizes, len(self._ranks)))
        return self._start(Kind.ALL_TO_ALL, operands, [output])

    # Several collectives with one handle

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._join([self.allreduce(tensor, opts) for tensor in tensors], tensors)

    def allgather_coalesced(
        self, output_lists: list[list[Tensor]], input_list: list[Tensor], opts: Any = None
    ) -> Work:
        """`output_lists` has a list for each rank, which mirrors the `input_list` of that rank."""
        pairs = list(zip(zip(*output_lists, strict=True), input_list, strict=True))
        works = [self.allgather(parts, tensor, opts) for parts, tensor in pairs]
        return self._join(works, [tensor for outputs in output_lists for tensor in outputs])

    def allgather_into_tensor_coalesced(
        self, wholes: list[Tensor], parts: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = list(zip(wholes, parts, strict=True))
        return self._join([self._allgather_base(*pair, opts) for pair in pairs], wholes)

    def reduce_scatter_tensor_coalesced(
        self, parts: list[Tensor], wholes: list[Tensor], opts: Any = None
    ) -> Work:
        pairs = list(zip(parts, wholes, strict=True))
        return self._join([self._reduce_scatter_base(*pair, opts) for pair in pairs], parts)

    # The names that PyTorch 2.13 and later call

    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    all_to_all_single = alltoall_base
    get_backend = _get_backend
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    # Messages

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> Work:
        operands = Operands(_NO_OPTIONS).read(_one(tensors))
        return self._start_message(Kind.SEND, operands, tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> Work:
        operands = Operands(_NO_OPTIONS).write(_one(tensors))
        return self._start_message(Kind.RECEIVE, operands, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Work:
        return self.recv(tensors, ANY_MEMBER, tag)

    def _start_message(
        self, kind: Kind, operands: Operands, results: list[Tensor], peer: int, tag: int
    ) -> Work:
        timeout = self.options._timeout.total_seconds()
        # The program does not wait for a coalesced message by itself, so that needs a deadline.
        ticket = self._issue(kind, operands, peer, 0 if self._coalesced is None else timeout, tag)
        work = MessageWork(self._reword, [ticket], results, operands.steps)
        work.group_timeout = timeout
        who = "no rank did" if peer == ANY_MEMBER else f"rank {self._ranks[peer]} did not"
        work.late = f"{who} {'receive' if kind is Kind.SEND else 'send'} a message with tag {tag}"
        return self._coalesce(work)
