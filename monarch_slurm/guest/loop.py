"""The opt-in that gives a script checkpoints, a save before the time limit, and TensorBoard."""

import math
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import Any, SupportsFloat

import torch

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver, Staging, answer_for
from monarch_slurm.checkpoint.staging import Stage
from monarch_slurm.guest.orders import (
    Delivered,
    DeliverSignals,
    Entered,
    Left,
    OrderTaker,
    Restore,
    Save,
    Signalled,
    Trace,
    Train,
)
from monarch_slurm.guest.signals import DeferredSignals, take_handled_sigterm
from monarch_slurm.guest.state import ScriptState
from monarch_slurm.train.profiling import Tracer
from monarch_slurm.train.reports import StepMetrics, StepsDone


class Loop:
    """Holds what a script's checkpoints keep: modules, optimizers, and whatever has a state dict.

    ```
    loop = Loop(model=model, optimizer=optimizer)
    for step in loop.steps(1000):
        ...
        loop.log(loss=loss)
    ```
    """

    def __init__(self, **objects: Any) -> None:
        self._state = ScriptState(objects)
        self._position = Position()
        self._signals = DeferredSignals()
        self._logged: dict[str, SupportsFloat] = {}
        self._done: list[tuple[int, float, dict[str, SupportsFloat]]] = []
        self._saver: Saver | None = None
        self._writing: list[futures.Future[Any]] = []

    def log(
        self, scalars: Mapping[str, SupportsFloat] | None = None, /, **named: SupportsFloat
    ) -> None:
        """Rank 0's values for this step. A name without a `/` goes under `train/`."""
        for name, value in {**(scalars or {}), **named}.items():
            # Tensors are read later, so that logging does not wait for the device.
            kept = value.detach().clone().view(()) if torch.is_tensor(value) else float(value)
            self._logged[name if "/" in name else f"train/{name}"] = kept

    def steps(self, count: int) -> Iterator[int]:
        """Like `range(count)`, but it restores the latest checkpoint and goes on from there.

        The registered objects are restored by the time that it returns. Saves happen between
        steps. Every rank must call it, once, with the same count.
        """
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"The number of steps must be a whole number above 0, not {count!r}.")
        taker, OrderTaker.here = OrderTaker.here, None
        if taker is None and OrderTaker.steps_done is not None:
            raise RuntimeError(
                "steps() was called a second time, and a run saves only one loop. Count the "
                "steps of all epochs or stages in one call, or use range() for those that "
                "need no checkpoint."
            )
        if taker is None:
            warnings.warn("This loop saves nothing: it is not in a `run.script`.", stacklevel=2)
            return iter(range(count))
        steps = self._follow(taker, count)
        next(steps)
        return _Steps(steps)

    def _follow(self, taker: OrderTaker, count: int) -> Iterator[int]:
        """Its first item is no step: it only says that the state is restored."""
        tracer = Tracer(taker.rank)
        try:
            with self._state.tracking():
                self._signals.wrap_handlers()
                if taker.rank == 0:
                    taker.news.send(Entered(count))
                yield from self._obey(taker, count, tracer)
        except GeneratorExit:
            if taker.rank == 0 and (step := self._position.step) < count:
                print(
                    f"Left the loop in step {step + 1} of {count}. No checkpoint is made here, "
                    "because the step may be half done. If no error follows and the data has run "
                    "out, give steps() the number of batches, so that the last step is saved.",
                    file=sys.stderr,
                )
            self._leave(taker)
            raise
        finally:
            self._signals.unwrap_handlers()
            tracer.abandon("the loop ended first.")
        self._signals.deliver()
        take_handled_sigterm()  # none of them has cut the loop short

    def _obey(self, taker: OrderTaker, count: int, tracer: Tracer) -> Iterator[int]:
        while True:
            order = taker.orders.get()
            self._report_signals(taker)
            match order:
                case Restore(directory, position):
                    self._position, OrderTaker.steps_done = position, position.step
                    if directory:
                        with self._state.on_own_device():
                            self._state.restore(directory, taker.rank, taker.workers)
                    yield -1
                case Train(last_step):
                    yield from self._train(last_step, tracer)
                    self._report(taker)
                case Save():
                    self._save(order, taker)
                case Trace(reply, rundir, request):
                    tracer.order(rundir, request, reply.send)
                case DeliverSignals():
                    self._deliver_signals(taker)
                case _ if self._position.step < count:
                    raise RuntimeError("Another rank has left the loop before this one.")
                case _:
                    self._state.begin_step()  # for the code that follows the loop
                    return

    def _deliver_signals(self, taker: OrderTaker) -> None:
        try:
            self._signals.deliver()
        except BaseException:
            self._leave(taker)
            raise
        taker.news.send(Delivered(taker.rank))

    def _leave(self, taker: OrderTaker) -> None:
        self._report_signals(taker)
        self._report(taker)
        taker.news.send(Left(self._position.step))
        futures.wait(self._writing)

    def _report_signals(self, taker: OrderTaker) -> None:
        while self._signals.received:
            name = signal.Signals(self._signals.received.pop()).name
            taker.news.send(Signalled(taker.rank, name))

    def _train(self, last_step: int, tracer: Tracer) -> Iterator[int]:
        while (step := self._position.step) < last_step:
            self._signals.wrap_handlers()
            self._state.begin_step()
            with tracer.step(step + 1):
                began, self._logged = time.perf_counter(), {}
                yield step
                seconds = time.perf_counter() - began
            total = self._position.training_seconds + seconds
            self._position = replace(self._position, step=step + 1, training_seconds=total)
            OrderTaker.steps_done = step + 1
            self._done.append((step + 1, seconds, self._logged))

    def _report(self, taker: OrderTaker) -> None:
        done, self._done = self._done, []
        if taker.rank != 0 or not done:
            return
        steps = [
            StepMetrics(step, seconds, {tag: float(value) for tag, value in logged.items()})
            for step, seconds, logged in done
        ]
        latest = {t: v for step in steps for t, v in step.scalars.items() if math.isfinite(v)}
        self._position = replace(
            self._position,
            loss=latest.get("train/loss", self._position.loss),
            validation_loss=latest.get("validation/loss", self._position.validation_loss),
        )
        taker.reports.send(StepsDone(self._position, steps))

    def _save(self, order: Save, taker: OrderTaker) -> None:
        with self._state.on_own_device():
            state = self._state.capture(taker.rank, taker.workers)
        if not (self._saver and self._saver.stage.follow(state)):
            self._saver = Saver(Stage(state), taker.rank, torch.device("cpu"))
        writing = self._saver.save(order.directory, Staging(self._position))
        outcome = partial(answer_for, self._position)
        writing.add_done_callback(lambda written: order.reply.send(outcome(written)))
        self._writing = [writing]
        self._saver.wait_for_copy()  # any line of the script may change the state


class _Steps:
    """Lets a `for` statement close the steps, even if the script also holds them in a variable.

    Python closes a generator only when the last reference to it goes. So each `for` gets a
    generator of its own, and `yield from` passes its closing on.
    """

    def __init__(self, steps: Iterator[int]) -> None:
        self._steps = steps
        self._was_left = False

    def __next__(self) -> int:
        self._require_not_left()
        return next(self._steps)

    def __iter__(self) -> Iterator[int]:
        self._require_not_left()
        try:
            yield from self._steps
        except GeneratorExit:
            self._was_left = True
            raise

    def _require_not_left(self) -> None:
        if self._was_left:
            raise RuntimeError(
                "The loop was left early, and cannot be entered again. To take its steps in "
                "several `for` statements, write `steps = iter(loop.steps(...))`."
            )
