"""Record the steps that test_optim.py compares with: `python record_optim.py torch` or `optax`.

It needs NumPy and that library, and never imports tallyboost. Each case pairs a tallyboost
config with the library's own spelling of it.
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np

random = np.random.default_rng(0)
START = random.normal(size=4).round(3)
# Sizes vary, so that clipping bites on some steps only, and epsilon matters in the last column.
GRADIENTS = (random.normal(size=(12, 4)) * random.choice([0.1, 3], (12, 1))).round(3)
GRADIENTS[:, -1] /= 2**20
WARM_UP = {"name": "linear", "start": 0.01, "end": 0.1, "steps": 4}
COSINE = {"name": "cosine", "start": 0.1, "end": 0.02, "steps": 6}


def torch_cases():
    import torch
    from torch import optim

    def run(config, kind, rates=None, **options):
        weights = torch.tensor(START, requires_grad=True)
        optimizer, path = kind([weights], **options), []
        scheduler = rates and rates(optimizer)
        for gradient in GRADIENTS:
            weights.grad = torch.tensor(gradient)
            if "clip_value" in config:
                torch.nn.utils.clip_grad_value_(weights, config["clip_value"])
            optimizer.step()
            if scheduler:
                scheduler.step()
            path.append(weights.tolist())
        return {"config": config, "weights": path}

    rules = {"sgd": "SGD", "adagrad": "Adagrad", "adadelta": "Adadelta", "adam": "Adam"}
    for name, title in rules.items():
        kind = getattr(optim, title)
        yield run({"name": name}, kind)
        config = {"name": name, "learning_rate": 0.1, "weight_decay": 0.3, "clip_value": 0.5}
        yield run(config, kind, lr=0.1, weight_decay=0.3)
    for nesterov in (False, True):
        options = {"momentum": 0.8, "nesterov": nesterov, "weight_decay": 0.1}
        yield run(
            {"name": "sgd", "learning_rate": WARM_UP, **options},
            optim.SGD,
            lambda optimizer: optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
            lr=0.1,
            **options,
        )
    yield run({"name": "adagrad", "epsilon": 0.1}, optim.Adagrad, eps=0.1)
    yield run({"name": "adadelta", "rho": 0.5, "epsilon": 0.1}, optim.Adadelta, rho=0.5, eps=0.1)
    config = {"name": "adam", "beta1": 0.5, "beta2": 0.7, "epsilon": 0.1}
    yield run(config, optim.Adam, betas=(0.5, 0.7), eps=0.1)
    yield run({"name": "adam", "decoupled_weight_decay": 0.3}, optim.AdamW, weight_decay=0.3)


def optax_cases():
    import jax
    import optax

    jax.config.update("jax_enable_x64", True)

    def run(config, *parts):
        chain, weights, path = optax.chain(*parts), jax.numpy.asarray(START), []
        state = chain.init(weights)
        for gradient in GRADIENTS:
            update, state = chain.update(jax.numpy.asarray(gradient), state, weights)
            weights = optax.apply_updates(weights, update)
            path.append(weights.tolist())
        return {"config": config, "weights": path}

    def in_float64(schedule):
        return lambda count: schedule(count.astype("float64"))

    by_norm = optax.clip_by_global_norm(1.0)
    yield run({"name": "sgd", "learning_rate": 0.1, "clip_norm": 1}, by_norm, optax.sgd(0.1))
    cosine = in_float64(optax.cosine_decay_schedule(0.1, 6, alpha=0.2))
    yield run({"name": "sgd", "learning_rate": COSINE, "momentum": 0.9}, optax.sgd(cosine, 0.9))
    yield run(
        {
            "name": "adam",
            "learning_rate": [WARM_UP, COSINE],
            "clip_value": 0.8,
            "clip_norm": 1,
            "weight_decay": 0.1,
            "decoupled_weight_decay": 0.3,
        },
        optax.clip(0.8),
        by_norm,
        optax.add_decayed_weights(0.1),
        optax.adamw(
            in_float64(optax.warmup_cosine_decay_schedule(0.01, 0.1, 4, 10, 0.02)), weight_decay=0.3
        ),
    )


if __name__ == "__main__":
    library = sys.argv[1]
    record = {
        "library": f"{library} {version(library)}",
        "start": START.tolist(),
        "gradients": GRADIENTS.tolist(),
        "cases": list({"torch": torch_cases, "optax": optax_cases}[library]()),
    }
    Path(__file__).with_name(f"optim_{library}.json").write_text(json.dumps(record) + "\n")
