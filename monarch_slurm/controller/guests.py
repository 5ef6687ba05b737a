"""Generations that run the user's own code: a torchrun script, or a controller program."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, cast

from monarch_slurm import events
from monarch_slurm.actor import Channel, MeshFailure, PortReceiver, ProcMesh, SupervisionError
from monarch_slurm.actor.calls import run_in
from monarch_slurm.actor.store import serve_store
from monarch_slurm.controller.generation import Generation
from monarch_slurm.events import Event
from monarch_slurm.guest.orders import Entered, Left, OrderTaker
from monarch_slurm.guest.runner import Runner, pass_on_sigterm
from monarch_slurm.node.cores import parse_cpu_masks
from monarch_slurm.recipe.entry import Entry
from monarch_slurm.train.trainer import Trainer

HANDLER_SECONDS = 120
"""How long code with a SIGTERM handler has to save and exit, if the job lasts."""
_POLL_SECONDS = 0.05


class GuestGeneration(Generation):
    """It is complete when every process has exited with status 0."""

    has_unknown_pauses = True

    def __init__(self, *details: Any) -> None:
        super().__init__(*details)
        self._exited: set[int] = set()
        self._is_leading = False
        self._last_sign: tuple[object, float] = (None, self.began)

    def excuses(self, failure: MeshFailure) -> bool:
        if failure.exit_status == 0:
            self._exited.update(failure.ranks)
        return failure.exit_status == 0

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
    ) -> Runner:
        directory = {"MONARCH_SLURM_RUN_DIR": str(self._setting.rundir)}
        return procs.spawn(self.name, Runner, directory | variables, defaults)

    def _announce(self, runners: Runner, guest: Literal["script", "program"], device: str) -> None:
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
        if not self._saved_before:  # else its loop will say where it resumes
            self._tell(events.TrainingResumed())
        self.is_working = True

    def _await_exits(self, meanwhile: Callable[[], Event | None]) -> Event:
        assert self.procs
        while len(self._exited) < len(self.procs):
            self._require_wanted()
            if ending := meanwhile() or (self._drain() if self.draining else None):
                return ending
        return events.Completed()

    def _drain(self) -> Event:
        assert self.procs
        asked = [
            run_in([proc], pass_on_sigterm, self.was_signalled) for proc in self.procs._members
        ]
        deadline = time.monotonic() + HANDLER_SECONDS
        handlers = set()
        for rank, answer in enumerate(asked):
            with contextlib.suppress(SupervisionError, TimeoutError):
                if answer.get(max(deadline - time.monotonic(), 0))[0]:
                    handlers.add(rank)
        while handlers - self._exited and time.monotonic() < deadline:
            self._require_wanted()
            time.sleep(_POLL_SECONDS)
        return events.Drained(step=self.step)


def _size(path: os.PathLike[str]) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


class ProgramGeneration(GuestGeneration):
    label = "program"

    def outlives(self, node: int) -> bool:
        return self.is_working and node != self.members[0]

    def _work(self) -> Event:
        run = self._setting.stored.recipe.run
        assert run.program
        device, _ = self._choose_device()
        runners = self._runners(self._spawn(self._hosts().slice(hosts=slice(1)), {}), {}, {})
        self._announce(runners, "program", device)
        runners.run_program.broadcast(Entry.parse(run.program), run.args)
        return self._await_exits(lambda: time.sleep(_POLL_SECONDS))


class ScriptGeneration(GuestGeneration):
    def _work(self) -> Event:
        recipe, hub = self._setting.stored.recipe, self._setting.hub
        assert recipe.run.script
        device, procs_per_node = self._choose_device()
        procs = self._spawn(self._hosts(), {"gpus": procs_per_node})
        runners = self._runners(procs, *self._torchrun_variables(procs_per_node))
        report_port, reports = Channel[Any].open()
        news_port, news = Channel[Entered | Left].open()
        takers = procs.spawn(self.name, OrderTaker, report_port, news_port)
        self._seat(runners, device, procs_per_node)
        takers.initialized.get()
        store = serve_store(hub.invitation.address)  # as torchrun's agent does
        self._announce(runners, "script", device)
        entry = Entry.parse(recipe.run.script)
        shares_gpus = device == "cuda" and not self._setting.on_slurm and len(self.members) > 1
        place = (hub.invitation.address, store.port)
        runners.run_script.broadcast(entry, recipe.run.args, *place, shares_gpus)

        def lead_if_asked() -> Event | None:
            if not isinstance(entered := _take(news, _POLL_SECONDS), Entered):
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

    def _seat(self, runners: Runner, device: str, procs_per_node: int) -> None:
        setting = self._setting
        count = procs_per_node if setting.on_slurm else len(runners)
        # Raised in a runner, a refusal would pass for the script's own failure, and be retried.
        parse_cpu_masks(setting.stored.recipe.cluster.cpu_masks, count)
        gpus = [setting.known.gpus[node] if device == "cuda" else 0 for node in self.members]
        runners.sit_down.call(setting.stored.recipe, count, gpus).get()

    def _lead(
        self, steps: int, takers: OrderTaker, reports: PortReceiver[Any], news: PortReceiver[Any]
    ) -> Event:
        recipe = self._setting.stored.recipe
        recipe = replace(
            recipe,
            train=replace(recipe.train, steps=steps, eval_every=None),
            data=replace(recipe.data, validation_fraction=0),
        )
        position, checkpoint = self._restore_from_disk(cast(Trainer, takers))
        leases = self._lease(recipe, cast(Trainer, takers), reports, position)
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
        while not (ending := leases.advance(draining=self.draining)):
            self._require_wanted()
            if left := _take(news, 0):
                leases.end_at(left.step)
            elif self._exited and not leases.is_saving:
                return events.Completed()
        return ending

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
