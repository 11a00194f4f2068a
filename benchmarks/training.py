"""Trains a transformer with sharded, offloaded Adam state, and measures what each replica keeps.

    python benchmarks/training.py [--budget 16MiB] [--steps N]

State is the bytes of weights and moments read back from each replica. The peak is the most that a
replica held on its device, as the runtime counts it. The peer is single-process torch.
"""

import argparse
import copy
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from meshwright.api import Trainer, training_step

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.training import Transformer, batches, token_loss, train_in_torch

LAYOUTS = ((1, None, 1), (2, "all", 2), (4, "all", 4), (4, "orthogonal:2", 2), (8, "all", 8))
"""Replicas, their grouping, and the size of a group."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="16MiB")
    parser.add_argument("--steps", type=int, default=3)
    args = parser.parse_args()
    module, data = Transformer(width=255, heads=5, hidden=1021, layers=4), batches(args.steps)
    reference = copy.deepcopy(module)
    optimizer = torch.optim.Adam(reference.parameters(), 1e-4)
    expected = train_in_torch(reference, token_loss, optimizer, data)
    sizes = [parameter.numel() for parameter in module.parameters()]
    moments = [value for state in optimizer.state.values() for value in state.values()]
    whole = sum(x.nbytes for x in (*reference.parameters(), *moments) if x.dim())
    print(f"{sum(sizes):,} parameters; torch keeps {whole:,} bytes of weights and moments.\n")
    print("| Replicas | Groups | State per replica | Whole / group | Padding | Peak | Loss error |")
    print("|---|---|---|---|---|---|---|")
    for replicas, grouping, group in LAYOUTS:
        optimizer = torch.optim.Adam(module.parameters(), 1e-4)
        step = training_step(module, token_loss, optimizer, *data[0], replicas=replicas)
        place = f"off-chip,{grouping},min-sharded:2" if grouping else "off-chip"
        step.run(f"stream-memory{{budget={args.budget} weights={place} optimizer={place}}}")
        with (
            tempfile.TemporaryDirectory() as folder,
            Trainer(step.save(Path(folder, "step.onnx")), threads=1) as trainer,
        ):
            losses = [trainer.step(*batch)["loss"] for batch in data]
            state = max(sum(roles.values()) for roles in trainer.state_bytes().values())
            peak = max(rank.usage.peak for rank in trainer.ranks.values())
        padding = 3 * 4 * sum(-size % group for size in sizes) // group
        error = np.abs(np.array(losses) / expected - 1).max()
        print(
            f"| {replicas} | {grouping or 'unsharded'} | {state:,} B | {whole // group:,} B "
            f"| {padding} B | {peak / 2**20:.1f} MiB of {args.budget} | {error:.0e} |"
        )


if __name__ == "__main__":
    main()
