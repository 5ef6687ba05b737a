"""Every recipe key, with its type, default, range and meaning. The docs are made from this."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


def setting(
    default: T,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
    auto: bool = False,
) -> T:
    """A field with limits. With `auto`, a recipe may write None as `auto`."""
    bounds = {"at least": least, "above": above, "at most": most, "below": below}
    limits = {word: bound for word, bound in bounds.items() if bound is not None}
    return field(default=default, metadata={"limits": limits, "choices": choices, "auto": auto})


@dataclass(frozen=True, kw_only=True)
class RunSection:
    name: str = "run"
    """Names the Slurm job. A recipe file that sets none is named after the file."""
    dir: str | None = None
    """The run directory, on storage that all nodes share. By default `runs/<name>`."""
    seed: int = setting(0, least=0)
    """Decides the first weights and the order of the samples."""
    task: str | None = None
    """A `Task` class to train in place of the language model: `file.py:Name` or `module:Name`."""
    script: str | None = None
    """A torchrun program, as `file.py` or a module's name, to run on every worker."""
    program: str | None = None
    """A controller program to run once: `file.py` or a module, perhaps with `:function`."""
    args: list[str] = field(default_factory=list)
    """The arguments of the script or program. One line of text is split as a shell would."""
    freeze: bool = True
    """Copy your code and configuration into the run directory, and use that copy in every job."""
    live_files: list[str] = field(default_factory=list)
    """Files, folders or patterns that are never frozen, such as a file that your script polls."""
    start_from: str | None = None
    """A checkpoint, or a run directory for its newest, from which a new run goes on."""
    after: list[str] = field(default_factory=list)
    """Run directories whose runs must complete before this one starts."""
    hook: str | None = None
    """A shell command to run when the run ends or is requeued."""

    @property
    def own_code(self) -> dict[str, str]:
        """By key, those of the task, the script and the program that are set."""
        named = {"run.task": self.task, "run.script": self.script, "run.program": self.program}
        return {key: entry for key, entry in named.items() if entry}

    @property
    def runs_user_code(self) -> bool:
        """Whether the user's own code runs in place of the built-in trainer."""
        return bool(self.script or self.program)


@dataclass(frozen=True, kw_only=True)
class ModelSection:
    name: str = setting("llama", choices=("llama",))
    """The architecture."""
    init_from: str | None = None
    """A Hugging Face name or folder. It gives the weights, and the `model` keys left unset."""
    dim: int = setting(512, least=2, most=2**17)
    """Width of the residual stream."""
    layers: int = setting(8, least=1, most=2**12)
    """Number of transformer blocks."""
    heads: int = setting(8, least=1, most=2**12)
    """Query heads."""
    head_dim: int | None = setting(None, least=2, most=2**16, auto=True)
    """Width of a head, an even number. `auto` is `dim / heads`."""
    kv_heads: int | None = setting(None, least=1, most=2**12, auto=True)
    """Key and value heads, a divisor of `heads`. `auto` is one for each query head."""
    ffn_dim: int | None = setting(None, least=1, most=2**20, auto=True)
    """Width of the SwiGLU layer. `auto` is 8/3 of `dim`, rounded up to a multiple of 64."""
    seq_len: int = setting(512, least=1, most=2**26)
    """Tokens in a sample."""
    vocab_size: int | None = setting(None, least=2, most=2**24, auto=True)
    """Rows of the embedding. `auto` is the tokenizer's size."""
    tie_embeddings: bool = False
    """Use the embedding as the output layer too."""
    rope_theta: float = setting(10000.0, above=0)
    """Base of the rotary position embedding."""
    rope_factor: float = setting(1.0, least=1)
    """Llama 3's scaling: long waves are stretched by this factor. 1 turns it off."""
    rope_original_len: int = setting(8192, least=1, most=2**26)
    """The context length from which that scaling starts."""
    rope_low_freq_factor: float = setting(1.0, above=0)
    """Waves that fit fewer times than this into `rope_original_len` are stretched fully."""
    rope_high_freq_factor: float = setting(4.0, above=0)
    """Waves that fit more times than this are not stretched."""
    norm_eps: float = setting(1e-5, above=0)
    """Epsilon of RMSNorm."""

    @property
    def ffn_width(self) -> int:
        return self.ffn_dim or 64 * -(-8 * self.dim // (3 * 64))

    @property
    def head_width(self) -> int:
        return self.head_dim or self.dim // self.heads

    @property
    def attention_widths(self) -> tuple[int, int]:
        """Of all heads together: the queries, and the keys or values."""
        return self.heads * self.head_width, (self.kv_heads or self.heads) * self.head_width

    @property
    def vocabulary(self) -> int:
        return self.vocab_size or 256

    @property
    def loss_chunk_tokens(self) -> int:
        """So many tokens' logits exist at a time: fewer values than the output layer has."""
        return max(self.dim // 2, 2**22 // self.vocabulary)


@dataclass(frozen=True, kw_only=True)
class DataSection:
    files: list[str] = field(default_factory=list)
    """Paths or globs, joined in order: text, JSON Lines, prepared folders or Megatron's `.idx`."""
    mixture: dict[str, float | None] = field(default_factory=dict)
    """In place of `files`: each source's path or glob, and its weight. `null` removes one."""
    tokenizer: str | None = setting(None, auto=True)
    """A Hugging Face name or folder, or `bytes`. `auto` is the model's, the data's, or `bytes`."""
    format: str = setting("text", choices=("text", "chat"))
    """With `chat`, each record is a conversation, and only the replies count in the loss."""
    chat_template: str | None = None
    """Replaces the tokenizer's chat template: a Jinja file, Jinja text, or another tokenizer."""
    mask_documents: bool = False
    """Keep attention from crossing the boundaries of the documents that share a sample."""
    validation_fraction: float = setting(0.01, least=0, below=1)
    """The share held out, from the end of the data; at least one sample. 0 means no validation."""


@dataclass(frozen=True, kw_only=True)
class TrainSection:
    steps: int = setting(1000, least=1)
    """Optimizer steps in the whole run."""
    global_batch: int = setting(32, least=1, most=2**24)
    """Samples a step, over all workers. It need not divide evenly among them."""
    micro_batch: int | None = setting(None, least=1, most=2**24, auto=True)
    """The most samples in one forward pass. `auto` is a worker's whole share."""
    eval_every: int | None = setting(500, least=1)
    """Steps between validations. The last step is always validated."""
    eval_samples: int | None = setting(1024, least=1)
    """The most samples in a validation, spread evenly over the held-out data. `null` is all."""
    log_every: int = setting(1, least=1)
    """Steps between points in TensorBoard. The last step is always logged."""
    precision: str = setting("auto", choices=("auto", "fp32", "bf16"))
    """Of the passes; `auto` is bf16 on GPUs and for a 16-bit model. State is always fp32."""
    deterministic: bool = False
    """Use only deterministic GPU kernels. CPU runs are deterministic without it."""
    activation_checkpointing: str = setting("none", choices=("none", "selective", "full"))
    """Recompute each block in the backward pass. `selective` keeps matrix products' results."""
    compile: bool = False
    """Run each block through `torch.compile`. The result is kept for restarts and requeues."""
    sample_tokens: int = setting(32, least=0, most=1024)
    """Tokens generated for TensorBoard at each validation. 0 turns that off."""
    prompts: list[str] = field(default_factory=list)
    """The texts that they continue. By default, the start of the held-out data."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSection:
    lr: float = setting(3e-4, above=0)
    """AdamW's peak learning rate."""
    beta1: float = setting(0.9, least=0, below=1)
    """Decay of the first moment."""
    beta2: float = setting(0.95, least=0, below=1)
    """Decay of the second moment."""
    eps: float = setting(1e-8, above=0)
    """AdamW's epsilon."""
    weight_decay: float = setting(0.1, least=0)
    """Applied to matrices, not to norms."""
    max_grad_norm: float | None = setting(1.0, above=0)
    """Gradients are clipped to this global norm. `null` turns clipping off."""
    schedule: str = setting("cosine", choices=("cosine", "wsd"))
    """What follows the warm-up: a cosine, or a stable rate and then a linear decay."""
    warmup_steps: int = setting(100, least=0)
    """Steps of linear warm-up."""
    schedule_steps: int | None = setting(None, least=1, auto=True)
    """Length of the schedule. `auto` is the `train.steps` that the run began with."""
    decay_fraction: float = setting(0.2, above=0, most=1)
    """The share of the schedule over which `wsd` decays."""
    final_lr_fraction: float = setting(0.1, least=0, most=1)
    """The rate at the end of the schedule and after it, as a share of `lr`."""
    outer_lr: float = setting(0.7, above=0)
    """With `diloco`: the rate of the outer optimizer, which has no schedule."""
    outer_momentum: float = setting(0.7, least=0, below=1)
    """With `diloco`: its Nesterov momentum. The paper has 0.9, for 500 steps apart."""


@dataclass(frozen=True, kw_only=True)
class ParallelSection:
    strategy: str = setting("auto", choices=("auto", "ddp", "fsdp", "hsdp", "diloco"))
    """How replicas and shards are used. `auto` is `plan`'s choice, or else `fsdp`."""
    replicate: int | None = setting(None, least=1, most=2**22, auto=True)
    """Number of replicas. `replicate x shard x tensor` is the number of workers."""
    shard: int | None = setting(None, least=1, most=2**22, auto=True)
    """Workers that share one replica. With `hsdp` or `diloco`, `auto` is one node's workers."""
    tensor: int | None = setting(None, least=1, most=2**12, auto=True)
    """Workers that split each layer, the sequence and the loss. `auto` is `plan`'s choice, or 1."""
    zero_stage: int = setting(3, least=2, most=3)
    """With 2, whole weights stay in memory through a step. With 3, one block's at a time."""
    sync_every: int = setting(20, least=1)
    """With `diloco`: the steps that replicas train apart. They also meet at the last step."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSection:
    every_steps: int | None = setting(None, least=1)
    """Save at each multiple of this step."""
    every_seconds: float | None = setting(1800.0, above=0)
    """Save at least this often. A crash redoes up to this much work. `null` turns it off."""
    keep: int = setting(3, least=1)
    """Checkpoints kept. With 1, a damaged checkpoint has no fallback."""
    keep_every: int | None = setting(None, least=1)
    """Save at each multiple of this step, and keep that checkpoint for good."""


@dataclass(frozen=True, kw_only=True)
class ClusterSection:
    nodes: int = setting(1, least=1, most=16384)
    """Nodes that train. Inside an allocation, `run` uses all but the spares instead."""
    spare_nodes: int = setting(0, least=0, most=1024)
    """Nodes on top, which stand by to replace one that is lost or keeps failing."""
    min_nodes: int | None = setting(None, least=1, auto=True)
    """With no spare left, go on with as few as these. `auto` is all: fewer change the rounding."""
    procs_per_node: int | None = setting(None, least=1, most=256, auto=True)
    """Workers on each node. `auto` is one for each GPU, or 1 on CPU."""
    device: str = setting("auto", choices=("auto", "cpu", "gpu"))
    """`auto` uses GPUs where torch finds them, and requires them where the job asked for them."""
    gpu: str | None = setting(None, auto=True)
    """The GPU to plan for, such as `mi300x`, or `none`. `auto` is `slurm.gpus_per_node`'s type."""
    threads_per_proc: int | None = setting(None, least=1, most=2**12, auto=True)
    """CPU threads a worker. `auto` is `OMP_NUM_THREADS`, or else an equal share of the cores."""
    interface: str | None = setting(None, auto=True)
    """The network interface between nodes. `auto` is the fastest on which they all meet."""
    bind: str = setting("auto", choices=("auto", "on", "off"))
    """Bind each worker to the cores and memory near its GPU. `auto` spares local CPU runs."""
    cpu_masks: list[str] = field(default_factory=list)
    """A site's own cores for each local rank, as `1-7` or `0xfe`, in place of those we choose."""
    presets: list[str] = field(default_factory=list)
    """Names of RCCL and ROCm settings to give the workers, for a GPU family, fabric or site."""
    cache_dir: str | None = setting(None, auto=True)
    """Node-local disk for the caches of MIOpen, Triton and inductor."""
    quick_check: bool = True
    """Check each node before it trains, and replace one that fails."""
    telemetry_seconds: float | None = setting(10.0, above=0)
    """Time between readings of the GPUs' sensors and error counts. `null` turns them off."""
    sysfs: str = "/sys"
    """Where the kernel's files on GPUs, cores and network cards are read."""

    @property
    def all_nodes(self) -> int:
        return self.nodes + self.spare_nodes


@dataclass(frozen=True, kw_only=True)
class SlurmSection:
    partition: str | None = None
    """sbatch's `--partition`."""
    account: str | None = None
    """sbatch's `--account`."""
    qos: str | None = None
    """sbatch's `--qos`."""
    time: str | None = None
    """The limit of each job, in any form of Slurm's: `90`, `30:00`, `12:00:00`, `2-12`, ..."""
    gpus_per_node: str | None = None
    """GPUs to ask for, such as `8` or `mi300x:8`. Without it the job asks for none."""
    setup: list[str] = field(default_factory=list)
    """Shell lines run unchanged before training, on the first node. A failing line ends the job."""
    node_setup: list[str] = field(default_factory=list)
    """Shell lines run once on every node, after `setup` and outside any container."""
    container: str | None = None
    """An image in which the controller and the workers run."""
    container_runtime: str = setting("auto", choices=("auto", "apptainer", "singularity", "pyxis"))
    """What starts it. `auto` is the first of these that the node has."""
    container_args: list[str] = field(default_factory=list)
    """Arguments added to the runtime's, after ours."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Any sbatch option, by its long name. `true` is a bare flag; `null` removes one of ours."""
    srun_args: list[str] = field(default_factory=list)
    """Arguments added to srun, after ours, so that they win."""
    srun_without: list[str] = field(default_factory=list)
    """Long names of our own srun options to leave out."""
    python: str | None = None
    """The interpreter on the compute nodes. By default, the one that starts the run."""

    @property
    def extra_options(self) -> dict[str, Any]:
        """`extra`, with each name as sbatch spells it, less the dashes in front."""
        return {name.lstrip("-").replace("_", "-"): value for name, value in self.extra.items()}

    @property
    def shares_our_python(self) -> bool:
        """Whether the workers can import just what the submitting process can."""
        return not (self.python or self.container or self.node_setup)


@dataclass(frozen=True, kw_only=True)
class RecoverySection:
    scope: str = setting("auto", choices=("auto", "job", "replica"))
    """What restarts after a failure. `auto` is `replica` with `diloco`, and else `job`."""
    min_replicas: int = setting(1, least=1)
    """With `scope: replica`: if fewer are healthy, all workers restart."""
    max_restarts: int = setting(3, least=0)
    """Restarts inside the allocation, in a row without progress. 0 means always requeue."""
    max_requeues: int = setting(3, least=0)
    """Requeues in a row without progress, after which the run fails."""
    max_interruptions: int = setting(30, least=0)
    """Requeues after a time limit or preemption, for your own code without a `Loop`."""
    hang_timeout: float | None = setting(None, above=0, auto=True)
    """Seconds without a step that count as a hang. `auto` follows from the measured times."""
    heartbeat_timeout: float = setting(10.0, least=2)
    """Seconds of silence after which a node or the controller counts as lost."""
    snapshots: bool = True
    """Keep the latest state in the nodes' memory, so that a restart redoes only moments."""
    warm_start: str = setting("auto", choices=("auto", "ahead", "off"))
    """`auto` forks workers from a template if a probe allows it, and else starts them `ahead`."""
    skip_non_finite: bool = False
    """Skip a batch whose loss is not finite twice, and record that, rather than fail."""
    straggler_ratio: float | None = setting(1.5, above=1)
    """A rank that keeps taking so many times the usual time is named, and a spare takes over."""
    compare_every: int | None = setting(100, least=1)
    """Steps between comparisons of the replicas, besides one at each save. `null` turns all off."""


@dataclass(frozen=True, kw_only=True)
class Phase:
    """What changes at a step. What it leaves out stays as it was."""

    global_batch: int | None = setting(None, least=1, most=2**24)
    """Samples a step, from this step on."""
    mixture: dict[str, float | None] = field(default_factory=dict)
    """All the sources to train on from this step on, and their weights."""
    skip_samples: int | None = setting(None, least=0, most=10**15)
    """Samples to pass over, once, before this step."""

    def describe(self) -> str:
        weights = ", ".join(f"{name} {weight:g}" for name, weight in self.mixture.items())
        changes = (
            self.global_batch and f"global batch {self.global_batch}",
            self.mixture and f"mixture {weights}",
            self.skip_samples and f"skip {self.skip_samples} samples",
        )
        return "; ".join(change for change in changes if isinstance(change, str))


@dataclass(frozen=True, kw_only=True)
class Recipe:
    run: RunSection = field(default_factory=RunSection)
    model: ModelSection = field(default_factory=ModelSection)
    data: DataSection = field(default_factory=DataSection)
    train: TrainSection = field(default_factory=TrainSection)
    optimizer: OptimizerSection = field(default_factory=OptimizerSection)
    parallel: ParallelSection = field(default_factory=ParallelSection)
    checkpoint: CheckpointSection = field(default_factory=CheckpointSection)
    cluster: ClusterSection = field(default_factory=ClusterSection)
    slurm: SlurmSection = field(default_factory=SlurmSection)
    recovery: RecoverySection = field(default_factory=RecoverySection)
    env: dict[str, str | None] = field(default_factory=dict)
    """Environment variables for the workers. `null` unsets one."""
    task: dict[str, str | None] = field(default_factory=dict)
    """Values for the attributes of the `run.task` class. `null` leaves the class's own."""
    phases: dict[int, Phase] = field(default_factory=dict)
    """By their first step: a new `global_batch` or `mixture`, or `skip_samples`."""
    unset_keys: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    """Not a key, but `load_recipe`'s record of the `model` and `optimizer` keys that the user left
    alone, with their values. With None, those that have their default value count as left alone.
    """

    def phases_between(self, after_step: int, up_to_step: int) -> list[tuple[int, str]]:
        """The step of each phase that begins in this span, and its changes in words."""
        steps = sorted(step for step in self.phases if after_step < step <= up_to_step)
        return [(step, self.phases[step].describe()) for step in steps]

    @property
    def is_diloco(self) -> bool:
        return self.parallel.strategy == "diloco" and not self.run.runs_user_code

    @property
    def min_live_replicas(self) -> int | None:
        """The fewest that train on through a failure. None if all workers restart."""
        recovery = self.recovery
        is_chosen = recovery.scope == "replica" or (recovery.scope == "auto" and self.is_diloco)
        return recovery.min_replicas if is_chosen and recovery.max_restarts else None

    @property
    def has_separate_replicas(self) -> bool:
        """Whether each has its own processes and default process group."""
        return self.is_diloco or self.min_live_replicas is not None

    @property
    def has_snapshots(self) -> bool:
        recovery = self.recovery
        return recovery.snapshots and recovery.max_restarts > 0 and not self.run.runs_user_code
