"""Recipes say what to train, and where. The classes here are for building one in Python."""

from monarch_slurm.recipe.schema import (
    CheckpointSection,
    ClusterSection,
    DataSection,
    LoggingSection,
    LoraSection,
    ModelSection,
    OptimizerSection,
    ParallelSection,
    Phase,
    Recipe,
    RecoverySection,
    RunSection,
    SlurmSection,
    TrainSection,
)

__all__ = [
    "CheckpointSection",
    "ClusterSection",
    "DataSection",
    "LoggingSection",
    "LoraSection",
    "ModelSection",
    "OptimizerSection",
    "ParallelSection",
    "Phase",
    "Recipe",
    "RecoverySection",
    "RunSection",
    "SlurmSection",
    "TrainSection",
]
