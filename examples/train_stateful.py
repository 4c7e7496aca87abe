"""DDP with worker processes, under torchdata's StatefulDataLoader.

    torchrun --nproc-per-node 2 examples/train_stateful.py DATA CHECKPOINTS --workers 2

Stop it at any time. Run again with as many workers, it goes on from the last checkpoint.
"""

import torch
import torch.distributed as dist
from common import OPTIONS, Editor, join_ranks, show, training_command_line, weighted_loss
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import wdsloader as wl


def main() -> None:
    parser = training_command_line(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    device = join_ranks()
    torch.manual_seed(0)
    model = DistributedDataParallel(Editor().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = wl.Loader(args.data, **OPTIONS)
    wl.check_ranks(loader)
    batches = StatefulDataLoader(
        loader, batch_size=None, num_workers=args.workers, pin_memory=device.type == "cuda"
    )
    parts = {"model": model, "optimizer": optimizer, "batches": batches}

    args.checkpoints.mkdir(parents=True, exist_ok=True)
    last, first_epoch, step = args.checkpoints / "last.pt", 0, 0
    if last.exists():
        state = torch.load(last, map_location="cpu")
        first_epoch, step = state["epoch"], state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])

    for epoch in range(first_epoch, args.epochs):
        loader.set_epoch(epoch)
        for batch in batches:
            batch |= {name: batch[name].to(device) for name in ("source", "target", "mask")}
            loss = weighted_loss(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
            show(step, loss, batch)
            if step % args.save_every == 0 and dist.get_rank() == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"epoch": epoch, "step": step}, last.with_suffix(".partial"))
                last.with_suffix(".partial").replace(last)
    dist.destroy_process_group()


if __name__ == "__main__":  # Spawned workers import this file.
    main()
