"""Hugging Face Accelerate, with gradient accumulation and a learning rate that falls to zero.

    torchrun --nproc-per-node 2 examples/train_accelerate.py DATA CHECKPOINTS

Stop it at any time. Run again, it goes on from the last checkpoint.
"""

import torch
from accelerate import Accelerator
from common import OPTIONS, Editor, show, training_command_line, weighted_loss

import wdsloader as wl

parser = training_command_line(__doc__)
parser.add_argument("--accumulate", type=int, default=2)
args = parser.parse_args()
accelerator = Accelerator(
    cpu=not torch.cuda.is_available(), gradient_accumulation_steps=args.accumulate
)
torch.manual_seed(0)
model = Editor()
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-2))

# The loader splits the data and moves the batches itself, so it needs no prepare().
loader = wl.Loader(args.data, accumulate=args.accumulate, device=accelerator.device, **OPTIONS)

# len(loader) is this rank's batches already, so it isn't divided by the ranks. The scheduler is
# not prepared either: a prepared one takes a step for every rank.
steps = args.epochs * len(loader) // args.accumulate
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))
accelerator.register_for_checkpointing(loader, scheduler)

step = 0
if finished := sorted(args.checkpoints.glob("step-*")):
    accelerator.load_state(finished[-1])
    step = int(finished[-1].name.removeprefix("step-"))

wl.check_ranks(loader)
while loader.epoch < args.epochs:
    for batch in loader:
        with accelerator.accumulate(model):
            # backward() divides by the accumulation steps, which loss_weight has done already.
            loss = weighted_loss(model, batch) * args.accumulate
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        show(step + 1, loss, batch)
        if not accelerator.sync_gradients:
            continue
        step += 1
        rate = scheduler.get_last_lr()[0]
        accelerator.print(f"step {step} rate {rate:.6f}\n", end="", flush=True)
        scheduler.step()
        if step % args.save_every == 0:
            partial = accelerator.save_state(args.checkpoints / "partial")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                partial.rename(args.checkpoints / f"step-{step:09d}")

accelerator.save_model(model, args.checkpoints / "final")
accelerator.end_training()
