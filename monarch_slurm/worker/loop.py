"""`Loop`, which gives a user's script checkpoints, a save before the time limit, and curves."""

import math
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, SupportsFloat

import torch

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.script_state import ScriptState
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.worker.checkpointer import Checkpointer
from monarch_slurm.worker.loop_actor import LoopActor
from monarch_slurm.worker.profiling import Tracer
from monarch_slurm.worker.protocol import (
    PEER_LEFT_LOOP,
    LoopEntered,
    LoopLeft,
    SignalReceived,
    SignalsDelivered,
    StepMetrics,
    StepsDone,
)
from monarch_slurm.worker.signals import DeferredSignals, take_handled_sigterm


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
        actor = LoopActor.here
        rank, workers = (actor.rank, actor.workers) if actor else (0, 1)
        self._state = ScriptState(objects, rank, workers)
        self._logged: dict[str, SupportsFloat] = {}

    def log(
        self, scalars: Mapping[str, SupportsFloat] | None = None, /, **named: SupportsFloat
    ) -> None:
        """Log rank 0's scalars for this step. A name without a `/` goes under `train/`."""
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
        actor, LoopActor.here = LoopActor.here, None
        if actor is None and LoopActor.steps_done is not None:
            raise RuntimeError(
                "steps() was called a second time, and a run saves only one loop. Count the "
                "steps of all epochs or stages in one call, or use range() for those that "
                "need no checkpoint."
            )
        if actor is None:
            warnings.warn("This loop saves nothing: it is not in a `run.script`.", stacklevel=2)
            return iter(range(count))
        steps = _LoopDriver(actor, self._state, self._logged, count).run()
        next(steps)
        return _Steps(steps)


class _LoopDriver:
    """Carries out the controller's calls on the script's thread, between the script's steps."""

    def __init__(
        self, actor: LoopActor, state: ScriptState, logged: dict[str, SupportsFloat], count: int
    ) -> None:
        self._actor = actor
        self._script_state = state
        self._logged = logged
        """The scalars of the current step, which `Loop.log` fills in."""
        self._count = count
        self._checkpointer = Checkpointer(ParallelDims(1, actor.workers), actor.rank, actor.reports)
        self._position = Position()
        self._signals = DeferredSignals()
        self._tracer = Tracer(actor.rank)
        self._unreported: list[tuple[int, float, dict[str, SupportsFloat]]] = []

    def run(self) -> Iterator[int]:
        """Yield -1 once the state is restored, and then the number of each step."""
        try:
            with self._script_state.tracking():
                self._signals.wrap_handlers()
                if self._actor.rank == 0:
                    self._actor.events.send(LoopEntered(self._count))
                yield from self._serve()
        except GeneratorExit:
            step = self._position.step
            if self._actor.rank == 0 and step < self._count:
                print(
                    f"Left the loop in step {step + 1} of {self._count}. No checkpoint is made "
                    "here, because the step may be half done. If no error follows and the data has "
                    "run out, give steps() the number of batches, so that the last step is saved.",
                    file=sys.stderr,
                )
            self._leave()
            raise
        finally:
            self._signals.unwrap_handlers()
            self._tracer.abandon("the loop ended first.")
        self._signals.deliver()
        take_handled_sigterm()  # forget any SIGTERM, since it did not cut the loop short

    def _serve(self) -> Iterator[int]:
        while True:
            call = self._actor.calls.get()
            self._report_signals()
            match call:
                case LoopActor.restore, source, position:
                    self._position, LoopActor.steps_done = position, position.step
                    if source:
                        with self._script_state.on_own_device():
                            self._script_state.restore(self._checkpointer.open(source))
                    yield -1
                case LoopActor.train, last_step:
                    yield from self._train(last_step)
                    self._report_steps()
                case LoopActor.save, reply, directory:
                    with self._script_state.on_own_device():
                        tensors = self._script_state.capture()
                        self._checkpointer.save(reply, directory, tensors, self._position, {})
                    self._checkpointer.staged.wait()  # any line of the script may change the state
                case LoopActor.profile, reply, rundir, request:
                    self._tracer.order(rundir, request, reply.send)
                case (LoopActor.deliver_signals,):
                    self._deliver_signals()
                case (LoopActor.release,):
                    break
        if self._position.step < self._count:
            raise RuntimeError(PEER_LEFT_LOOP)
        self._script_state.begin_step()  # for the code that follows the loop

    def _train(self, last_step: int) -> Iterator[int]:
        for step in range(self._position.step, last_step):
            self._signals.wrap_handlers()
            self._script_state.begin_step()
            self._logged.clear()
            with self._tracer.step(step + 1):
                began = time.perf_counter()
                yield step
                seconds = time.perf_counter() - began
            total = self._position.training_seconds + seconds
            self._position = replace(self._position, step=step + 1, training_seconds=total)
            LoopActor.steps_done = step + 1
            self._unreported.append((step + 1, seconds, self._logged.copy()))

    def _deliver_signals(self) -> None:
        try:
            self._signals.deliver()
        except BaseException:
            self._leave()
            raise
        self._actor.events.send(SignalsDelivered(self._actor.rank))

    def _leave(self) -> None:
        self._report_signals()
        self._report_steps()
        self._actor.events.send(LoopLeft(self._position.step))
        self._checkpointer.wait_for_write()

    def _report_signals(self) -> None:
        while self._signals.received:
            name = signal.Signals(self._signals.received.pop()).name
            self._actor.events.send(SignalReceived(self._actor.rank, name))

    def _report_steps(self) -> None:
        done, self._unreported = self._unreported, []
        if self._actor.rank != 0 or not done:  # other ranks need not wait for their logged tensors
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
        self._checkpointer.report(StepsDone(self._position, steps))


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
