"""The launcher: the process that starts a job's agents, shows the progress, and outlives them.

It is the one path into training, for `run` on a laptop, `run` in an allocation and a submitted job.
In an allocation the agents are started through srun, and otherwise as local processes.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from monarch_slurm.actor.host import die_with_parent
from monarch_slurm.agent.node_setup import agent_arguments, bound_paths
from monarch_slurm.errors import InputError, MonarchSlurmError, SlurmError
from monarch_slurm.launch import sbatch_file
from monarch_slurm.launch.freeze import report_package_changes
from monarch_slurm.launch.preflight import check_launch, check_site, check_slurm_can_log, rundir_of
from monarch_slurm.launch.record import LaunchOrigin, origin_of
from monarch_slurm.launch.run_after import wait_for_others
from monarch_slurm.node.versions import require_supported_torch
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recovery.journal_owner import JournalOwner, finish_orphaned_job
from monarch_slurm.report.progress import ProgressPrinter
from monarch_slurm.run import finish, liveness, rendezvous
from monarch_slurm.run.state import RunState, StateName
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, crashes, events, make_private
from monarch_slurm.rundir.journal import Journal
from monarch_slurm.rundir.logs import GrowingLog, open_log
from monarch_slurm.rundir.redaction import private_texts
from monarch_slurm.slurm import commands, container
from monarch_slurm.slurm.command_proxy import new_proxy_address
from monarch_slurm.slurm.job import SCRIPT_ARGUMENTS, SlurmJob, script_arguments
from monarch_slurm.slurm.sbatch import SETUP_FAILED, setup_lines
from monarch_slurm.slurm.signals import SLURM_SIGNALS, SignalRecorder
from monarch_slurm.slurm.srun import after_setup, check_allocation, srun_environment, srun_options
from monarch_slurm.trackers.job import END_SECONDS, REQUEUE_SECONDS, JobTrackers


def _srun_commands(
    rundir: RunDir, job_epoch: int, nodes: int, recipe: Recipe
) -> tuple[list[str], list[str]]:
    """Return the srun command for the agents, and one for the nodes' set-up (or an empty list).

    Pyxis leaves no process outside the container, so the nodes' set-up then needs its own step.
    """
    slurm, agent = recipe.slurm, agent_arguments(rundir, job_epoch)
    check_allocation()
    srun = ["srun", *srun_options(slurm, rundir, nodes)]
    node_setup = [sys.executable, "-u", "-m", "monarch_slurm.agent.node_setup"]
    node_setup += [str(rundir), str(job_epoch)]
    if container.uses_pyxis(slurm):
        address = new_proxy_address()
        options = container.pyxis_options(slurm, bound_paths(StoredRecipe.read(rundir), os.environ))
        inside = [*options, *container.entry_command(slurm, address, agent)]
        return [*srun, "--overlap", *inside], [*srun, "--overlap", *node_setup, address]
    if slurm.container or slurm.node_setup:
        return [*srun, *node_setup], []
    return [*srun, slurm.python or sys.executable, *agent], []


@dataclass
class Agents:
    """The agents' processes. They do not receive Ctrl-C, and they die with this process."""

    processes: list[subprocess.Popen[bytes]]
    has_second_step: bool = False

    @classmethod
    def local(cls, rundir: RunDir, job_epoch: int, nodes: int) -> "Agents":
        """Start one agent on this machine for each simulated node."""
        agent = [sys.executable, *agent_arguments(rundir, job_epoch)]
        processes = []
        for index in range(nodes):
            with open_log(rundir.agent_log(index)) as log:
                process = subprocess.Popen(
                    [*agent, str(index), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            processes.append(process)
        return cls(processes)

    @classmethod
    def on_slurm(
        cls, rundir: RunDir, job_epoch: int, nodes: int, recipe: Recipe, *, set_up: bool
    ) -> "Agents":
        """Start one agent on each node. With `set_up`, the lines of `slurm.setup` run first."""
        srun, beside = _srun_commands(rundir, job_epoch, nodes, recipe)
        command, variables = after_setup(recipe.slurm.setup if set_up else [], srun, beside=beside)
        process = subprocess.Popen(
            command,
            env=srun_environment() | variables,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
        )
        return cls([process], has_second_step=bool(beside))

    @property
    def returncodes(self) -> list[int | None]:
        return [process.poll() for process in self.processes]

    def environment(self) -> dict[str, str]:
        """The variables with which srun was started. They are empty once it has exited."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.processes[0].pid).environ()
        return {}

    def end(self) -> None:
        """Send SIGTERM and then SIGKILL, because srun would wait forever for a lost node."""
        for number, patience in ((signal.SIGTERM, 1), (signal.SIGKILL, None)):
            for process in self.processes:
                with contextlib.suppress(ProcessLookupError):
                    if self.has_second_step:
                        os.killpg(process.pid, number)
                    else:
                        process.send_signal(number)
            for process in self.processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(patience)


_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5


@contextlib.contextmanager
def no_requeue_after_the_run(rundir: RunDir, job: SlurmJob) -> Iterator[None]:
    """Keep Slurm from queueing the job once more after its run has ended.

    From 24.05 on, Slurm marks a job when its grace time begins, and keeps the mark through our own
    `scontrol requeue`. When that job later exits, Slurm treats it as preempted and requeues it.
    A batch script may start several runs in turn, so each one allows requeues again.
    """
    was_forbidden = False
    with contextlib.suppress(SlurmError):  # the run can still continue in a successor job
        if job.restart_count and commands.show_job(job.id).get("Requeue") == "0":
            was_forbidden = True
            commands.set_requeue(job.id, allowed=True)
    try:
        yield
    finally:
        if job.restart_count:
            run_state = RunState.read(rundir)
            if not run_state.continues_in(job.id) and (was_forbidden or run_state.was_preempted):
                with contextlib.suppress(SlurmError):  # a needless requeue finds nothing to do
                    commands.set_requeue(job.id, allowed=False)


def exit_status(state: StateName) -> int:
    """The exit status for a state. A requeue must not look like success to a batch script."""
    return {"completed": 0, "stopped": 0, "requeued": os.EX_TEMPFAIL}.get(state, 1)


def run(recipe: Recipe, arguments: Sequence[str], origin: LaunchOrigin | None = None) -> StateName:
    """Train here, or on the surrounding allocation. `arguments` are those of the `run` command."""
    origin = origin or origin_of(arguments[0] if arguments else recipe, arguments[1:])
    job = SlurmJob.from_environment()
    return _run_in_job(recipe, job, arguments, origin) if job else run_here(recipe, origin)


def continue_if_requeued(arguments: Sequence[str]) -> StateName | None:
    """Continue the run that expects this job, if any, without reading the recipe file."""
    job = SlurmJob.from_environment()
    rundir = job and sbatch_file.run_to_continue(job, arguments)
    return continue_from_script(rundir, job, arguments) if job and rundir else None


def continue_from_script(rundir: RunDir, job: SlurmJob, arguments: Sequence[str]) -> StateName:
    """Continue the run from its stored recipe, when called by the user's batch script."""
    with _as_line_of_script(rundir, job, arguments):
        return continue_in_job(rundir, job, RunState.read(rundir), set_up=True)


@contextlib.contextmanager
def _as_line_of_script(rundir: RunDir, job: SlurmJob, arguments: Sequence[str]) -> Iterator[None]:
    """Record what a requeued or successor job needs in order to find this run again."""
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise InputError("`run` starts its own srun. Call it once, without srun in front of it.")
    given = script_arguments()
    os.environ[SCRIPT_ARGUMENTS] = json.dumps(list(arguments) if given is None else given)
    sbatch_file.leave_hint(job, arguments, rundir)
    try:
        with no_requeue_after_the_run(rundir, job):
            yield
    finally:
        if not RunState.read(rundir).continues_in(job.id):
            sbatch_file.remove_hint(job, arguments)


def _run_in_job(
    recipe: Recipe, job: SlurmJob, arguments: Sequence[str], origin: LaunchOrigin
) -> StateName:
    if state := continue_if_requeued(arguments):
        return state
    rundir = rundir_of(recipe)
    is_requeued = sbatch_file.is_requeued_job(job, RunState.read(rundir))
    if is_requeued or sbatch_file.may_only_continue(job, rundir):
        return continue_from_script(rundir, job, arguments)
    with _as_line_of_script(rundir, job, arguments):
        return _launch_in_job(recipe, rundir, job, origin)


def _launch_in_job(
    recipe: Recipe, rundir: RunDir, job: SlurmJob, origin: LaunchOrigin
) -> StateName:
    try:
        batch = job.info().batch and "SLURM_STEP_ID" not in os.environ
    except SlurmError as error:
        raise InputError(
            f"SLURM_JOB_ID is set, but: {error}. Unset it to train on this machine."
        ) from None
    if batch:
        _hide_job_output(recipe)
    setup_lines(recipe.slurm.setup)
    check_site(recipe)
    check_allocation()
    srun_options(recipe.slurm, rundir, job.nodes)
    wait_for_others(recipe, origin)
    launch = check_launch(recipe, job.nodes, job.id, origin=origin)
    check_slurm_can_log(rundir)
    epoch = launch.claim().epoch
    if batch:
        sbatch_file.record_batch_file(job, rundir, epoch)
    return Launcher(rundir, launch.stored.recipe, job, epoch, batch=batch, set_up=True).run()


def run_here(recipe: Recipe, origin: LaunchOrigin | None = None) -> StateName:
    """Launch the run on this machine, without Slurm, and return when it has ended."""
    if SlurmJob.from_environment():
        raise InputError("This is inside a Slurm job. Start it from the login node, with --submit.")
    require_supported_torch()
    wait_for_others(recipe, origin)
    launch = check_launch(recipe, recipe.cluster.all_nodes, origin=origin)
    return Launcher(launch.rundir, launch.stored.recipe, None, launch.claim().epoch).run()


def continue_in_job(
    rundir: RunDir, job: SlurmJob, run_state: RunState, *, set_up: bool
) -> StateName:
    """Continue with the stored recipe, in a job that the journal knows of."""
    if run_state.job_id != job.id:
        print(f"Nothing to do: {rundir} has been started anew since job {job.id} was queued.")
        return "cancelled"
    recipe = StoredRecipe.read(rundir).recipe
    _hide_job_output(recipe)
    if run_state.job_epoch is not None:
        _account_for_lost_job(rundir, run_state, recipe, job)
        run_state = RunState.read(rundir)
    if run_state.finished:
        print(f"Nothing to do: the run is {run_state.state}. {run_state.error or ''}")
        return run_state.state
    report_package_changes(rundir)
    return Launcher(rundir, recipe, job, run_state.launch_epoch, batch=True, set_up=set_up).run()


def _hide_job_output(recipe: Recipe) -> None:
    """Make the job's output file private if the recipe may hold secrets, as it repeats the logs."""
    if private_texts(asdict(recipe)):
        for stream in (Path("/proc/self/fd/1"), Path("/proc/self/fd/2")):
            if os.path.isfile(stream):
                make_private(stream)


def _account_for_lost_job(
    rundir: RunDir, run_state: RunState, recipe: Recipe, job: SlurmJob
) -> None:
    """Record a job that died unannounced and was requeued, so that the budgets count it."""
    owner = JournalOwner(rundir, run_state, recipe, job=None)
    detail = f"Job {job.id} ended without warning, and Slurm requeued it."
    lost = events.Failed(
        cause="job_lost", step=rundir.read_progress().step, detail=detail, needs_new_job=True
    )
    owner.record_crashes()
    owner.finish_or_requeue(owner.record(lost))


@dataclass
class Launcher:
    """Starts the agents, shows the progress, and writes the job's ending if no controller does."""

    rundir: RunDir
    recipe: Recipe
    job: SlurmJob | None
    launch_epoch: int
    batch: bool = False
    set_up: bool = False
    """True if the lines of `slurm.setup` have not been run by the batch script."""

    def __post_init__(self) -> None:
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        self._signals = SignalRecorder([signal.SIGINT, *SLURM_SIGNALS, *hang_up])
        self._printer = ProgressPrinter(self.rundir, RunState.read(self.rundir).record.epoch + 1)
        self._trackers = JobTrackers(self.rundir, self.recipe)

    def run(self) -> StateName:
        """Run the job to its end. Outside a batch job, a requeue only restarts the agents."""
        print(f"Run directory: {self.rundir}", flush=True)
        try:
            while True:
                must_restart = self._run_agents()
                run_state = self._printer.update()
                if run_state.launch_epoch != self.launch_epoch:
                    raise MonarchSlurmError(f"Another run has taken over {self.rundir}.")
                if not must_restart and (self.batch or run_state.state != "requeued"):
                    state = run_state.state
                    self._end_trackers(END_SECONDS if run_state.finished else REQUEUE_SECONDS)
                    return state
        finally:
            self._trackers.close()
            if not self.job:  # in a job, Slurm's signals must not interrupt the wait for a hook
                self._signals.restore()

    def _end_trackers(self, seconds: float) -> None:
        """Give the trackers time for the last steps, unless the user presses Ctrl-C."""
        self._trackers.end(seconds, lambda: self._signals.take() == signal.SIGINT)
        self._printer.update()

    def _run_agents(self) -> bool:
        """Start the agents and wait for them. True if they crashed and are to be started again."""
        rundir, job = self.rundir, self.job
        run_state = RunState.read(rundir)
        if run_state.finished or run_state.launch_epoch != self.launch_epoch:
            return False
        nodes = job.nodes if job else self.recipe.cluster.all_nodes
        started = events.JobStarted(
            nodes=nodes,
            job_id=job.id if job else None,
            cluster=job.cluster if job else None,
            restart_count=job.restart_count if job else 0,
            batch=self.batch,
            **liveness.this_process(),
        )
        journal = Journal.claim(rundir, run_state.record, started)
        if request := rundir.end_request(self.launch_epoch):
            finish.finish_run(rundir, journal, finish.choose_final_state(request), stay=bool(job))
            return False
        head_log = GrowingLog(rundir.agent_log(0))
        if job:
            agents = Agents.on_slurm(rundir, journal.epoch, nodes, self.recipe, set_up=self.set_up)
        else:
            agents = Agents.local(rundir, journal.epoch, nodes)
        try:
            self._watch(agents, journal.epoch)
            setup_failed = agents.returncodes == [SETUP_FAILED]
            status = agents.returncodes[0]
            if status and self._printer.update().job_epoch == journal.epoch:
                self._report_crash_from(head_log, status, journal.epoch)
            must_leave = rundir.requested("vacate", journal.epoch)  # agents.end() would set it
        finally:
            agents.end()
        if self._printer.update().job_epoch != journal.epoch:
            return False
        error = "A line of slurm.setup failed; see the job's output."
        cause = events.Aborted(error=error) if setup_failed else None
        can_restart = not must_leave and crashes.has_head_crashed(rundir, journal.epoch)
        return finish_orphaned_job(
            rundir, journal.epoch, self.recipe, job, cause, can_restart=can_restart
        )

    def _report_crash_from(self, head_log: GrowingLog, status: int, job_epoch: int) -> None:
        """Report the first agent's crash from its log, if it could not write its own report."""
        reports = crashes.read_crash_reports(self.rundir, job_epoch)
        reported = {(report.process, report.node) for report in reports}
        output = head_log.new_lines()
        crash = crashes.parse_crash(output, "agent", 0) if status == 1 else None
        # Later, a signal such as SIGABRT may be only the result of another process's death.
        if not crash and not self._printer.update().controller:
            crash = crashes.parse_fatal_signal(output, "agent", 0)
        if crash and ("agent", 0) not in reported:
            if self.job and not self.batch:  # this process may be on a login node
                crash = replace(crash, host="the first node")
            crashes.write_crash_report(self.rundir, job_epoch, crash)

    def _watch(self, agents: Agents, job_epoch: int) -> None:
        """Wait until the agents exit, outstay the job's end, or cannot get a controller."""
        deadline = float("inf")
        while None in agents.returncodes and self._has_time(deadline):
            if number := self._signals.take():
                self._handle_signal(number, job_epoch)
            run_state = self._printer.update()
            run_state.save_cache(self.rundir)
            self._poll_trackers(agents, run_state)
            if run_state.job_epoch != job_epoch:
                deadline = min(deadline, time.monotonic() + _EXIT_SECONDS)
            elif not run_state.generation and self._will_have_no_controller(job_epoch):
                return
            time.sleep(_POLL_SECONDS)

    def _poll_trackers(self, agents: Agents, run_state: RunState) -> None:
        """The trackers need what `slurm.setup` exports, which only srun has if we ran the lines."""
        if self._trackers.awaits_start:
            if not (self.set_up and self.recipe.slurm.setup):
                self._trackers.start(os.environ)
            elif run_state.controller and (environment := agents.environment()):
                self._trackers.start(environment)
        self._trackers.poll()

    def _will_have_no_controller(self, job_epoch: int) -> bool:
        """True if the first controller crashed with no address published: no election follows."""
        rundir = self.rundir
        if rendezvous.look_up(rundir, job_epoch) or not crashes.has_head_crashed(rundir, job_epoch):
            return False
        # The address is also removed when the job ends, so check that the journal shows no ending.
        is_open = self._printer.update().job_epoch == job_epoch
        return is_open and not rendezvous.look_up(rundir, job_epoch)

    def _has_time(self, deadline: float) -> bool:
        """True until the deadline has passed. It is extended while a hook is running."""
        late = time.monotonic() - deadline
        return late < 0 or late < finish.seconds_needed(self.rundir)

    def _handle_signal(self, number: int, job_epoch: int) -> None:
        """In a batch job, any signal but SIGINT vacates the nodes. Other signals stop the run."""
        if self.batch and number != signal.SIGINT:
            self.rundir.request("vacate", job_epoch)
        elif number == signal.SIGINT and self.rundir.requested("stop", self.launch_epoch):
            self.rundir.request("cancel", self.launch_epoch)  # a second Ctrl-C does not wait
        else:
            self.rundir.request("stop", self.launch_epoch)
