"""A home with as many finished jobs as months of work leave, made from one that has really run."""

import json
import random
import shutil
import time

HOUR_S = 3600
MODELS, NOTEBOOKS = ("resnet", "vit", "convnext"), ("vision.ipynb", "ablations.ipynb")


def multiply(folder, count, steps=100, settings=40):
    """Make run-0, run-1 and so on, each an hour older than the last. Returns their last losses by name."""
    record, state = (json.loads((folder / name).read_text()) for name in ("job.json", "status.json"))
    chance, losses, now = random.Random(0), {}, time.time()
    for number in range(count):
        name, created = f"run-{number}", now - number * HOUR_S
        copy, rate, floor = folder.with_name(name), chance.choice([0.1, 0.01, 0.001]), chance.random()
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("job.json", "data"))
        params = {"lr": rate, "model": MODELS[number % 3], "seed": number}
        params |= {f"config.setting{index}": index for index in range(settings)}
        (copy / "sketch.json").write_text(json.dumps({"params": params, "helpers": {}}))
        with (copy / "journal.jsonl").open("w") as journal:
            for step in range(steps):
                values = {"loss": floor + 1 / (step + 1), "accuracy": (1 - floor) * step / steps}
                print(json.dumps({"kind": "metrics", "rank": 0, "step": step, "values": values}), file=journal)
        losses[name] = values["loss"]
        ending = {"status": "Failed", "reason": "MemoryError"} if number % 10 == 9 else {}
        times = {"started": created, "ended": created + chance.randrange(20, 3000)}
        (copy / "status.json").write_text(json.dumps(state | times | ending))
        about = {"name": name, "family": name, "id": f"{number:016x}", "notebook": NOTEBOOKS[number % 2]}
        (copy / "job.json").write_text(json.dumps(record | about | {"created": created}))
    return losses
