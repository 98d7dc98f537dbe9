"""Published weights load, and give the outputs that their own libraries give."""

from pathlib import Path

import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download

from tk_ckpt import load_weights

RESNET, GPT2 = "timm/resnet18.a1_in1k", "openai-community/gpt2"


@pytest.fixture(scope="module")
def resnet_file():
    return Path(hf_hub_download(RESNET, "model.safetensors"))


@pytest.fixture(scope="module")
def resnet():
    return timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()


@pytest.fixture(scope="module")
def images():
    return torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("levels_up", [0, 1, 3], ids=["file", "snapshot", "cache folder"])
def test_resnet_gives_the_outputs_of_timms_own_load(levels_up, resnet_file, resnet, images):
    model = timm.create_model("resnet18").eval()
    report = load_weights(model, [resnet_file, *resnet_file.parents][levels_up], strict=True)
    assert report.loaded == list(model.state_dict())
    assert torch.equal(model(images), resnet(images))


def test_with_ten_classes_exactly_the_head_is_reported(resnet_file, resnet, images):
    model = timm.create_model("resnet18", num_classes=10).eval()
    head = model.fc.weight.clone()
    report = load_weights(model, resnet_file, strict=True, ignore="fc")
    assert report.mismatched == ["fc.weight", "fc.bias"]
    assert report.missing == report.unexpected == []
    assert "(1000, 512) in the source, (10, 512) in the model" in str(report)
    assert torch.equal(model.fc.weight, head)
    assert torch.equal(model.forward_features(images), resnet.forward_features(images))


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_gpt2_loads_with_or_without_its_prefix_and_fills_its_tied_head(prefix):
    path = hf_hub_download(GPT2, "model.safetensors")
    reference = transformers.GPT2LMHeadModel.from_pretrained(GPT2).eval()
    model = transformers.GPT2LMHeadModel(reference.config).eval()
    report = load_weights(model, path, rename={"": prefix})
    assert "lm_head.weight" in report.loaded
    assert report.missing == report.mismatched == []
    # The file also has the causal masks, which transformers no longer keeps.
    assert sorted(report.unexpected) == sorted(f"{prefix}h.{i}.attn.bias" for i in range(12))
    assert model.lm_head.weight is model.transformer.wte.weight
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    tokens = torch.tensor([[464, 2068, 7586, 21831]])
    with torch.no_grad():
        # Not to the bit: the reference's mapped weights are aligned differently.
        torch.testing.assert_close(model(tokens).logits, reference(tokens).logits)
