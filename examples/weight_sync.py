"""Publishes a model's weights after each training step, and pulls them in another process.

With vLLM engines as the readers, call `publisher.push(urls)` in place of `infer`: see docs/weights.md.
"""

import multiprocessing

import torch

from ascend_kv import WeightPublisher, pull_weights


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1))


def infer(publisher: str, version: str) -> float:
    model = make_model()
    model.load_state_dict(dict(pull_weights(publisher, version)))
    return float(model(torch.ones(256)).item())


if __name__ == "__main__":
    model = make_model()
    with (
        WeightPublisher(host="127.0.0.1") as publisher,
        multiprocessing.get_context("spawn").Pool(1) as worker,
    ):
        for step in range(3):
            with torch.no_grad():
                for weight in model.parameters():
                    weight.add_(torch.randn_like(weight) / 100)
            publisher.publish(f"step-{step}", model.state_dict())  # leave them alone until they are pulled
            output = worker.apply(infer, [publisher.address, f"step-{step}"])
            assert abs(output - model(torch.ones(256)).item()) < 1e-4
            print(f"step-{step}: the worker's model gives {output:.4f}, as the trainer's does")
