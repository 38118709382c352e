"""PyTorch's handle on operations that are in flight."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import pslite
from pslite.torch._untraced import untraced


@untraced
class Work(dist.Work):
    """Completes when its `tickets` have completed and its `steps` have run. A step is what remains
    to be done in Python, such as a copy to a tensor that is not contiguous. `reword` turns the
    library's message for a failure into one for the program.

    On a GPU too, wait() blocks the calling thread. The `results` are then visible to every stream.
    """

    def __init__(
        self,
        reword: Callable[[str], str],
        tickets: list[pslite.Ticket[Any]],
        results: list[torch.Tensor],
        steps: Sequence[Callable[[], object]] = (),
    ) -> None:
        super().__init__()
        self._reword, self.tickets, self._results, self._steps = reword, tickets, results, steps
        self._lock = threading.RLock()
        self._failure: tuple[str, str] | None = None
        self._future: torch.futures.Future[Any] | None = None
        # The work is a key of this dict until it has completed.
        self.unfinished: dict[Work, None] = {}

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout` of the caller's own, the operation continues. 0 means no timeout."""
        seconds = timeout.total_seconds() if timeout and timeout.days >= 0 else None
        if not self._await(seconds):
            raise pslite.Error(f"the operation is still in flight after {seconds:g} s", "TIMED_OUT")
        if self._failure:
            raise pslite.Error(*self._failure)
        return True

    def _await(self, seconds: float | None) -> bool:
        """Returns whether the work has completed. Even after a failure it waits for every ticket,
        because the program may then use the tensors again."""
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        for ticket in self.tickets:
            try:
                ticket.wait(max(0, deadline - time.monotonic()))
            except TimeoutError:
                return False
            except pslite.Error as error:
                self._failure = self._failure or (self._reword(str(error)), error.status)
        if self._steps:
            self._run_steps()
        self.unfinished.pop(self, None)
        return True

    def _run_steps(self) -> None:
        with self._lock:
            try:
                for step in () if self._failure else self._steps:
                    step()
            except RuntimeError as error:
                self._failure = str(error), getattr(error, "status", "INVALID")
            self._steps = ()

    def is_completed(self) -> bool:
        return self._await(0)

    def is_success(self) -> bool:
        return not self._failure

    def exception(self) -> pslite.Error | None:
        return pslite.Error(*self._failure) if self._failure else None

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future[Any]:
        """Each future has a thread of its own, because its callbacks may wait for other futures, as
        those of PyTorch's PowerSGD hook do. Python joins that thread before it shuts down."""
        with self._lock:
            if self._future is None:
                gpus = list({tensor.device for tensor in self._results if tensor.is_cuda})
                ended: torch.futures.Future[Any] = torch.futures.Future(devices=list(gpus))
                # C++ sees a failure only if a callback raises it. It cannot see set_exception().
                future = ended.then(lambda _: self.result())
                if self.is_completed():
                    ended.set_result(self._results)
                else:
                    threading.Thread(
                        target=self._complete,
                        args=[ended, gpus],
                        name="pslite-future",
                        daemon=False,
                    ).start()
                self._future = future
            return self._future

    def _complete(self, ended: torch.futures.Future[Any], gpus: list[torch.device]) -> None:
        # result() raises a failure again, for the future.
        with contextlib.suppress(Exception):
            # A new thread starts on GPU 0, and would create a CUDA context there.
            if gpus:
                torch.cuda.set_device(gpus[0])
            self.wait()
        ended.set_result(self._results)


@untraced
class MessageWork(Work):
    """A send or a receive. As on gloo, its timeout begins with wait(), so that a program can post a
    receive long before the message comes."""

    # The group sets these. `late` says whose fault a timeout is.
    group_timeout: float
    late: str

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not timeout and not self._await(self.group_timeout):
            (ticket,) = self.tickets
            ticket.cancel()
            self._await(None)
            if self._failure:
                message = f"{self.late} within the group's timeout of {self.group_timeout:g} s"
                self._failure = message, "TIMED_OUT"
        return super().wait(timeout)

    def _source_rank(self) -> int:
        self.wait()
        return int(self.tickets[0].wait())

    source_rank = _source_rank


class _Carrier(dist.ProcessGroup):
    work: Work

    def allreduce(self, *arguments: Any) -> Work:
        return self.work


def held_by_pytorch(work: Work) -> Any:
    """Returns a handle that C++ may keep. Given `work` itself, C++ keeps only its C++ half, whose
    wait() never returns once the Python half is freed. PyTorch makes a handle that holds both
    halves whenever C++ calls a group that is written in Python."""
    carrier = _Carrier(0, 1)  # type: ignore[call-arg, arg-type, unused-ignore]
    carrier.work = work
    return dist.ProcessGroup.allreduce(carrier, [], dist.AllreduceOptions())
