"""Generations that run the user's own code: a torchrun script, or a controller program."""

import contextlib
import gc
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from monarch_slurm.actor import (
    Channel,
    MeshFailure,
    PortReceiver,
    ProcMesh,
    SupervisionError,
    run_on_procs,
)
from monarch_slurm.actor.network import serve_store
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.step_scheduler import StepScheduler
from monarch_slurm.node.cpu_cores import parse_cpu_masks
from monarch_slurm.recipe.entry_point import EntryPoint
from monarch_slurm.rundir import events
from monarch_slurm.rundir.events import Event
from monarch_slurm.worker.loop_actor import LoopActor
from monarch_slurm.worker.protocol import (
    LoopEntered,
    LoopEvent,
    LoopLeft,
    SignalReceived,
    SignalsDelivered,
)
from monarch_slurm.worker.script import UserCodeRunner, pass_on_sigterm
from monarch_slurm.worker.signals import TERMINATED

HANDLER_SECONDS = 120
"""How long code with a SIGTERM handler has to save and exit, if the job lasts."""
_POLL_SECONDS = 0.05
_SIGNAL_SPREAD_SECONDS = 2
"""How much later than a worker the controller may hear that Slurm has signalled the job."""
_USER_SIGNALS = ("SIGUSR1", "SIGUSR2")
_STEPS_TO_REACT = 100
"""A script that trains on for more steps after a user signal did not take it as a call to stop."""


class UserGeneration(Generation):
    """It is complete when every process has exited with status 0."""

    has_unknown_pauses = True

    def __init__(self, *details: Any) -> None:
        super().__init__(*details)
        self._exited: set[int] = set()
        self._terminated: list[int] = []
        self._is_leading = self._has_made_last_save = False
        self._last_sign: tuple[object, float] = (None, self.began)

    def excuses(self, failure: MeshFailure) -> bool:
        status = failure.exit_status
        if status == TERMINATED:
            self._terminated += failure.ranks
        # A handler may end its process in any way, while those of other ranks are still saving.
        is_by_handler = status is not None and (status > 0 or status == -signal.SIGTERM)
        is_excused = (
            status in (0, TERMINATED)
            or self._has_made_last_save
            or (is_by_handler and self.draining and not self._is_leading)
        )
        if is_excused:
            self._exited.update(failure.ranks)
        return is_excused

    def unled_silence(self) -> float | None:
        if self._is_leading or not self.is_working:
            return None
        rundir = self._setting.rundir
        sizes = [_size(log) for log in (rundir.output_log, rundir.rank_log(0, self.label))]
        if sizes != self._last_sign[0]:
            self._last_sign = sizes, time.monotonic()
        return time.monotonic() - self._last_sign[1]

    def _runners(
        self, procs: ProcMesh, variables: dict[str, str], defaults: dict[str, str]
    ) -> UserCodeRunner:
        directory = {"MONARCH_SLURM_RUN_DIR": str(self._setting.rundir)}
        return procs.spawn(self.name, UserCodeRunner, directory | variables, defaults)

    def _announce(
        self, runners: UserCodeRunner, guest: Literal["script", "program"], device: str
    ) -> None:
        pids = self._by_host(runners.pid.call().get())
        self._tell(
            events.GenerationStarted(
                generation=self._number,
                step=0,
                checkpoint=None,
                device=device,
                replicate=len(runners),
                shard=1,
                hosts=[self._setting.hub.names[node] for node in self.members[: len(pids)]],
                nodes=self.members[: len(pids)],
                pids=pids,
                guest=guest,
            )
        )
        gc.collect()  # the last generation's store closes with it
        self.is_working = True

    def _await_exits(self, meanwhile: Callable[[], Event | None]) -> Event:
        assert self.procs
        while True:
            self._require_wanted()
            have_all_exited = len(self._exited) == len(self.procs)
            if self._terminated and not self.draining and not self._hears_of_ending():
                return self._cut_short(self._terminated[0], "exited after SIGTERM")
            if have_all_exited:
                return events.Completed()
            if ending := meanwhile() or (self._drain(meanwhile) if self.draining else None):
                return ending

    def _hears_of_ending(self) -> bool:
        """Wait a moment to learn whether a signal that ended a rank has ended the job."""
        deadline = time.monotonic() + _SIGNAL_SPREAD_SECONDS
        while not self.draining and time.monotonic() < deadline:
            self._require_wanted()
            time.sleep(_POLL_SECONDS)
        return self.draining

    def _cut_short(self, rank: int, what_happened: str) -> events.Failed:
        node, host = self.place_of(rank)
        who = f"Rank {rank}" if self.label == "rank" else f"The {self.label}"
        return events.Failed(
            cause="worker_died",
            step=self.step,
            detail=f"{who} on {host} {what_happened}, so its work is not known to be done.",
            rank=rank,
            host=host,
            node=node,
            unnoticed=_SIGNAL_SPREAD_SECONDS,
        )

    def _drain(self, meanwhile: Callable[[], Event | None]) -> Event:
        assert self.procs
        asked = [
            run_on_procs([proc], pass_on_sigterm, self.was_signalled)
            for proc in self.procs.proc_ids
        ]
        deadline = time.monotonic() + HANDLER_SECONDS
        handlers = set()
        for rank, answer in enumerate(asked):
            with contextlib.suppress(SupervisionError, TimeoutError):
                if answer.get(max(deadline - time.monotonic(), 0))[0]:
                    handlers.add(rank)
        while handlers - self._exited and time.monotonic() < deadline:
            self._require_wanted()
            if ending := meanwhile():  # the script may only now have reached its loop
                return ending
        return events.Drained(step=self.step)


def _size(path: os.PathLike[str]) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


class ProgramGeneration(UserGeneration):
    label = "program"

    def outlives(self, node: int) -> bool:
        return self.is_working and node != self.members[0]

    def _work(self) -> Event:
        run = self._setting.stored.recipe.run
        assert run.program
        device, _ = self._choose_device()
        runners = self._runners(self._spawn(self._hosts().slice(hosts=slice(1)), {}), {}, {})
        self._announce(runners, "program", device)
        runners.run_program.broadcast(EntryPoint.parse(run.program), run.args)
        return self._await_exits(lambda: time.sleep(_POLL_SECONDS))


class ScriptGeneration(UserGeneration):
    def _work(self) -> Event:
        recipe, hub = self._setting.stored.recipe, self._setting.hub
        assert recipe.run.script
        device, procs_per_node = self._choose_device()
        procs = self._spawn(self._hosts(), {"gpus": procs_per_node})
        runners = self._runners(procs, *self._torchrun_variables(procs_per_node))
        report_port, reports = Channel[Any].open()
        news_port, news = Channel[LoopEvent].open()
        takers = procs.spawn(self.name, LoopActor, report_port, news_port)
        self._seat(runners, device, procs_per_node)
        takers.initialized.get()
        store = serve_store(hub.connection_info.address)  # as torchrun's agent does
        self._announce(runners, "script", device)
        entry = EntryPoint.parse(recipe.run.script)
        shares_gpus = device == "cuda" and not self._setting.on_slurm and len(self.members) > 1
        place = (hub.connection_info.address, store.port)
        runners.run_script.broadcast(entry, recipe.run.args, *place, shares_gpus)

        def lead_if_asked() -> Event | None:
            if not isinstance(entered := _take(news, _POLL_SECONDS), LoopEntered):
                return None
            self.began, self._is_leading = time.monotonic(), True  # restoring has its own time
            try:
                ending = self._lead(entered.steps, takers, reports, news)
            except SupervisionError:  # if by a failure, that reaches the controller by its hook
                ending = events.Completed()
            finally:
                self._is_leading = False
            if not isinstance(ending, events.Completed):
                return ending
            takers.release.broadcast()
            return None

        return self._await_exits(lead_if_asked)

    def _seat(self, runners: UserCodeRunner, device: str, procs_per_node: int) -> None:
        setting = self._setting
        count = procs_per_node if setting.on_slurm else len(runners)
        # Raised in a runner, a refusal would pass for the script's own failure, and be retried.
        parse_cpu_masks(setting.stored.recipe.cluster.cpu_masks, count)
        gpus = [setting.known.gpus[node] if device == "cuda" else 0 for node in self.members]
        runners.bind_cpus.call(setting.stored.recipe, count, gpus).get()

    def _lead(
        self, steps: int, takers: LoopActor, reports: PortReceiver[Any], news: PortReceiver[Any]
    ) -> Event:
        recipe = self._setting.stored.recipe
        recipe = replace(
            recipe,
            train=replace(recipe.train, steps=steps, eval_every=None),
            data=replace(recipe.data, validation_fraction=0),
        )
        position, checkpoint = self._restore_from_disk(takers)
        leases = self._lease(recipe, takers, reports, position)
        leases.catch_up_from(position.step)
        self.leases = leases
        self._tell(
            events.LoopStarted(
                step=leases.position.step,
                steps=steps,
                checkpoint=checkpoint,
                training_seconds=position.training_seconds,
            )
        )
        return self._drive(leases, steps, takers, news)

    def _drive(
        self, leases: StepScheduler, steps: int, takers: LoopActor, news: PortReceiver[Any]
    ) -> Event:
        """Grant steps until the loop is over. A signal to a rank halts it for a save."""
        signalled: set[SignalReceived] = set()
        delivered_at = 0
        is_halting, ending = False, None
        while not ending:
            self._require_wanted()
            ending = leases.advance(draining=self.draining or is_halting)
            while item := _take(news, 0):
                if isinstance(item, LoopLeft):
                    leases.end_at(item.step)
                elif isinstance(item, SignalReceived):
                    signalled.add(item)
                    is_halting = True
            if not is_halting and self.step > delivered_at + _STEPS_TO_REACT:
                signalled = {noted for noted in signalled if noted.name not in _USER_SIGNALS}
            if isinstance(ending, events.Drained) and not self.draining:
                takers.deliver_signals.broadcast()
                is_halting, ending, delivered_at = False, None, self.step
            elif not ending and self._exited and not leases.is_saving:
                ending = events.Completed()
        if isinstance(ending, events.Drained) and signalled:
            self._run_handlers(takers, news, {noted.rank for noted in signalled})
        elif isinstance(ending, events.Completed) and signalled and self.step < steps:
            if self._hears_of_ending():
                return events.Drained(step=self.step)
            first = min(signalled, key=lambda noted: (noted.rank, noted.name))
            return self._cut_short(first.rank, f"left its loop of {steps} steps after {first.name}")
        return ending

    def _run_handlers(self, takers: LoopActor, news: PortReceiver[Any], ranks: set[int]) -> None:
        """After the last save, give these ranks the signals that their loops deferred."""
        self._has_made_last_save = True
        takers.deliver_signals.broadcast()
        deadline = time.monotonic() + HANDLER_SECONDS
        while ranks - self._exited and time.monotonic() < deadline:
            self._require_wanted()
            if isinstance(item := _take(news, _POLL_SECONDS), SignalsDelivered):
                ranks.discard(item.rank)

    def _torchrun_variables(self, procs_per_node: int) -> tuple[dict[str, str], dict[str, str]]:
        """Those that it sets, and those that it sets unless the user has."""
        recipe = self._setting.stored.recipe
        variables = {
            "TORCHELASTIC_RUN_ID": recipe.run.name,
            "TORCHELASTIC_RESTART_COUNT": str(self._number - 1),
            "TORCHELASTIC_MAX_RESTARTS": str(recipe.recovery.max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_ERROR_FILE": os.devnull,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        }
        defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
        if recipe.cluster.threads_per_proc:
            variables["OMP_NUM_THREADS"] = str(recipe.cluster.threads_per_proc)
        elif procs_per_node > 1:
            defaults["OMP_NUM_THREADS"] = "1"
        return variables, defaults


def _take(receiver: PortReceiver[Any], timeout: float) -> Any:
    try:
        return receiver.recv().get(timeout)
    except TimeoutError:
        return None
