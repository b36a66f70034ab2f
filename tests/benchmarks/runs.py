"""A run that a benchmark and the trainer can both make."""

from tests.support import text_layer


def short_run(folder):
    """Overrides under which each step moves the loss by far more than a table rounds it."""
    keys = text_layer(folder, words=200)["dataset"]
    return [
        *(f"dataset.{key}={value}" for key, value in keys.items()),
        *["model.n_embd=8", "model.n_layer=1", "generation.prompt=None"],
        *["optimizer.learning_rate=0.1", "optimizer.lr_schedule.warmup_steps=1"],
        *["training.block_size=8", "training.batch_size=2", "training.max_iters=4"],
        f"logging.output_dir={folder / 'run'}",
    ]
