"""A tiny model and a table for each diffusion example. `make gpu` runs this with a folder."""

import csv
import sys
from pathlib import Path

from tests.diffusion.tiny_models import save_flux, save_qwen, save_wan
from tests.samples import image_bytes, noise, triple

SAMPLES = 7  # so that one of two ranks gets a filler
MODELS = {
    "flux_kontext": save_flux,
    "qwen_image_edit": save_qwen,
    "wan_edit": save_wan,
    "flux_dpo": save_flux,
    "flux_grpo": save_flux,
}


def write_table(folder, example, with_refs=True):
    rows = []
    for n in range(SAMPLES):
        size, frames = (32, 64) if n % 2 else (64, 32), (1, 5, 9)[n % 3 * (example == "wan_edit")]
        source, target, _ = files = triple(n, size, frames, n)
        row = {"src": source, "tgt": target}
        if example == "flux_grpo":
            row = {}
        elif example == "flux_dpo":
            row = {"src": source, "chosen": target, "rejected": f"{n}-worse.png"}
            files[row["rejected"]] = image_bytes(noise(*size, 100 + n))
        elif example != "wan_edit" and with_refs:
            for slot in range(2):
                row[f"ref{slot}"] = f"{n}-{slot}.png" if slot < n % 3 else ""
                files[row[f"ref{slot}"]] = image_bytes(noise(32, 32 + 64 * slot, n))
        for name in filter(None, row.values()):
            (folder / name).write_bytes(files[name])
        rows.append(row | {"prompt": f"make it {'very ' * n}red"})
    with open(folder / "table.csv", "w", newline="") as file:
        table = csv.DictWriter(file, rows[0])
        table.writeheader()
        table.writerows(rows)
    return folder / "table.csv"


if __name__ == "__main__":
    for example, save in MODELS.items():
        save(Path(sys.argv[1], example, "model"))
        write_table(Path(sys.argv[1], example), example)
