"""The weights' part of the fingerprint, on files that the safetensors library has written."""

import pytest
import torch
from safetensors.torch import save_file

from ascend_kv.vllm_support import weight_samples
from ascend_kv.vllm_support.weight_samples import MAX_TENSORS


def weights(experts=3):
    torch.manual_seed(0)
    dense = {"q_proj.weight": torch.randn(300, 300).bfloat16(), "k_scale": torch.tensor(0.5)}
    return dense | {"empty": torch.ones(0)} | {f"mlp.experts.{n}.w": torch.randn(2) for n in range(experts)}


def digest_of(folder, tensors, files=1):
    paths = [folder / f"{number}-of-{files}.safetensors" for number in range(files)]
    for number, path in enumerate(paths):
        save_file(dict(list(tensors.items())[number::files]), path, metadata={"saved": str(path)})
    return weight_samples.digest(weight_samples.of_files(paths))


@pytest.mark.parametrize("experts", [3, 2 * MAX_TENSORS])
def test_it_is_the_same_from_any_files_and_from_memory(tmp_path, experts):
    tensors = weights(experts)
    pushed = {name: weight_samples.of_tensor(name, tensor) for name, tensor in reversed(tensors.items())}
    assert digest_of(tmp_path, tensors) == digest_of(tmp_path, tensors, 3) == weight_samples.digest(pushed)


@pytest.mark.parametrize("name", ["q_proj.weight", "k_scale"])
def test_a_changed_tensor_shows_among_many_experts(tmp_path, name):
    tensors = weights(8 * MAX_TENSORS)
    assert digest_of(tmp_path, tensors) != digest_of(tmp_path, tensors | {name: tensors[name] * 1.01})


def test_it_reads_a_bounded_number_of_tensors(tmp_path):
    save_file(weights(2 * MAX_TENSORS), tmp_path / "model.safetensors")
    assert len(weight_samples.of_files([tmp_path / "model.safetensors"])) == MAX_TENSORS


def test_files_of_other_formats_are_sampled_as_bytes(tmp_path):
    path, digests = tmp_path / "pytorch_model.bin", []
    for scale in (1, 1, 2):
        torch.save({"weight": torch.ones(1 << 20) * scale}, path)
        digests.append(weight_samples.digest(weight_samples.of_files([path])))
    assert digests[0] == digests[1] != digests[2]
