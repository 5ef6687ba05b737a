"""A plain single-process PyTorch loop, which every parallel layout must agree with."""

import copy

import torch
from torch.nn import functional

from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.models.llama import Llama
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.schedule import learning_rate


def read_run(directory):
    stored = StoredRecipe.read(RunDir(directory))
    return stored.recipe, TokenDataset(stored.recipe, stored.corpus, RunDir(directory).inputs)


def mean_loss(model, tokens, documents=None):
    tokens = torch.as_tensor(tokens)
    inputs = tokens[:, :-1]
    logits = model(inputs) if documents is None else logits_of_documents(model, inputs, documents)
    return functional.cross_entropy(logits.flatten(0, -2), tokens[:, 1:].flatten())


def logits_of_documents(model, inputs, documents):
    """Each document gets a row of its own, padded at its end, so that no mask is needed."""
    lengths = [
        length
        for row in torch.as_tensor(documents)
        for length in row.unique_consecutive(return_counts=True)[1].tolist()
    ]
    rows = torch.nn.utils.rnn.pad_sequence(inputs.flatten().split(lengths), batch_first=True)
    return model(rows)[torch.arange(rows.shape[1]) < torch.tensor(lengths)[:, None]]


def plain_adamw(model, config, **options):
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    norms = [parameter for parameter in model.parameters() if parameter.dim() == 1]
    groups = [{"params": matrices}, {"params": norms, "weight_decay": 0}]
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(
        groups, betas=betas, eps=config.eps, weight_decay=config.weight_decay, **options
    )


class PlainMuon:
    """torch's Muon for the matrices of a Llama's layers, and its AdamW for the rest."""

    def __init__(self, model, config):
        hidden = [weight for weight in model.layers.parameters() if weight.dim() == 2]
        rest = torch.nn.ParameterList(p for p in model.parameters() if p not in {*hidden})
        options = {"weight_decay": config.weight_decay, "adjust_lr_fn": "match_rms_adamw"}
        self.parts = [torch.optim.Muon(hidden, **options), plain_adamw(rest, config)]
        self.param_groups = [group for part in self.parts for group in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()


def plain_optimizer(model, config):
    return (PlainMuon if config.name == "muon" else plain_adamw)(model, config)


def plain_step(model, optimizer, config, step, tokens, documents=None):
    loss = mean_loss(model, tokens, documents)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate(config, step)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), norm


def train_plainly(directory, steps=None):
    """The model, losses, gradient norms and last validation loss of that run's recipe."""
    torch.set_num_threads(1)
    recipe, samples = read_run(directory)
    model = Llama(recipe.model)
    model.initialize(recipe.run.seed)
    optimizer = plain_optimizer(model, recipe.optimizer)
    batch = recipe.train.global_batch
    results = []
    for step in range(steps or recipe.train.steps):
        tokens, _, documents, _ = samples.training(range(step * batch, (step + 1) * batch))
        results.append(plain_step(model, optimizer, recipe.optimizer, step + 1, tokens, documents))
    tokens, _, documents, _ = samples.validation(range(samples.validation_count))
    validation = mean_loss(model, tokens, documents).item()
    return model, [loss for loss, _ in results], [norm.item() for _, norm in results], validation


def train_by_diloco(directory, replicas):
    """The outer model and the losses, as the paper has it, with torch's own optimizers."""
    recipe, samples = read_run(directory)
    config, batch, losses = recipe.optimizer, recipe.train.global_batch, []
    (model := Llama(recipe.model)).initialize(recipe.run.seed)
    outer = torch.optim.SGD(
        model.parameters(), config.outer_lr, config.outer_momentum, nesterov=True
    )
    copies = [copy.deepcopy(model) for _ in range(replicas)]
    inner = [plain_optimizer(own, config) for own in copies]
    for step in range(1, recipe.train.steps + 1):
        tokens = torch.from_numpy(samples.training(range((step - 1) * batch, step * batch)).tokens)
        shares = zip(copies, inner, tokens.chunk(replicas), strict=True)
        losses.append(sum(plain_step(m, o, config, step, t)[0] for m, o, t in shares) / replicas)
        if step % recipe.parallel.sync_every == 0 or step == recipe.train.steps:
            for start, *ends in zip(*(m.parameters() for m in (model, *copies)), strict=True):
                start.grad = (start - sum(ends) / replicas).detach()
            outer.step()
            for own in copies:
                own.load_state_dict(model.state_dict())
    return model, losses
