"""What save_pretrained wrote loads into the same class, and exports load back into transformers."""

import os

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tk_all as tk
from ranks import run_ranks
from tk_ckpt._cli import main as tk_ckpt

# Each replaces the option of that name in any config that has it.
TINY = {
    **dict.fromkeys(["hidden_size", "d_model", "embed_dim", "out_hidden_size"], 32),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "d_ff", "ffn_dim"], 24),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "shared_intermediate_size"], 24),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_decoder_layers", "depth"], 2),
    **dict.fromkeys(["encoder_layers", "decoder_layers", "num_experts_per_tok"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_heads"], 2),
    # More than ten, since "10" sorts before "2".
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 12),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 8),
    **{"head_dim": 16, "v_head_dim": 8, "vocab_size": 64, "pad_token_id": 0},
}
ARCHITECTURES = [
    *("ViTForImageClassification", "Dinov2Model", "BeitModel", "CLIPModel", "BertForMaskedLM"),
    *("GPTNeoXForCausalLM", "T5ForConditionalGeneration", "MarianMTModel"),
    *("MixtralForCausalLM", "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM", "GptOssForCausalLM"),
    *("LlavaForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"),
    *("Gemma3ForConditionalGeneration", "Glm4vMoeForConditionalGeneration"),
]


def tiny_options(config):
    options = {k: TINY[k] for k, v in vars(config).items() if k in TINY and type(v) is int}
    if "qk_rope_head_dim" in options:  # The config derives it.
        options.pop("head_dim", None)
    for key in config.sub_configs:
        if inner := getattr(config, key, None):
            options[key] = type(inner)(**tiny_options(inner))
    return options


def tiny_config(name):
    kind = getattr(transformers, name).config_class
    return kind(**tiny_options(kind()))


def build(name, seed):
    torch.manual_seed(seed)
    model = getattr(transformers, name)(tiny_config(name)).eval()
    for key, tensor in model.state_dict().items():  # Many start as zeros, or ones.
        if tensor.is_floating_point() and key not in (model._keys_to_ignore_on_save or ()):
            tensor.add_(torch.rand(tensor.shape) / 10)
    return model


def assert_same(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def check_loading(saved, model, folder, caplog):
    tk.load_weights(model, folder, strict=True)
    assert_same(model, saved)
    tk.load_weights(model, saved.state_dict(), strict=True)  # These names need no conversion.
    assert_same(model, saved)
    assert not [record for record in caplog.records if record.name == "tk.ckpt"]


def exported_and_cast(model, folder, dtype):
    """Return the model as transformers loads it from an export, and from its own files."""
    with tk.Checkpointer(folder / "run", {"model": model}) as checkpoints:
        checkpoints.save(1)
    assert tk_ckpt(["export", f"{folder}/run", "model", f"{folder}/out/", "--dtype", dtype]) == 0
    model.config.save_pretrained(folder / "out")
    return [type(model).from_pretrained(folder / name, dtype=dtype) for name in ("out", "saved")]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_saved_weights_load_and_an_export_equals_transformers_own_cast(name, tmp_path, caplog):
    saved = build(name, 0)
    saved.save_pretrained(tmp_path / "saved", max_shard_size="50KB")
    check_loading(saved, build(name, 1), tmp_path / "saved", caplog)
    ours, theirs = exported_and_cast(saved, tmp_path, "float16" if "T5" in name else "bfloat16")
    assert_same(ours, theirs)
    if name.endswith("CausalLM"):
        tokens = torch.tensor([[3, 1, 4, 1, 5]])
        assert torch.equal(ours(tokens).logits, theirs(tokens).logits)


def all_architectures():
    from transformers.models.auto import modeling_auto as auto

    tasks = "", "_FOR_CAUSAL_LM", "_FOR_IMAGE_TEXT_TO_TEXT", "_FOR_OBJECT_DETECTION"
    names = [name for t in tasks for name in getattr(auto, f"MODEL{t}_MAPPING_NAMES").values()]
    return sorted({name for name in names if isinstance(name, str)})


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", all_architectures() if os.environ.get("TK_FULL_SWEEP") == "1" else ["JambaForCausalLM"]
)
def test_any_architecture_that_can_be_made_tiny_loads(name, tmp_path, caplog):
    try:
        with torch.device("meta"):
            size = getattr(transformers, name)(tiny_config(name)).num_parameters()
        if size > 5_000_000:
            pytest.skip("it stays large")
        saved = build(name, 0)
        saved.save_pretrained(tmp_path / "saved")
        assert_same(type(saved).from_pretrained(tmp_path / "saved"), saved)
    except Exception as error:
        pytest.skip(f"transformers itself fails with these options: {type(error).__name__}")
    check_loading(saved, build(name, 1), tmp_path / "saved", caplog)
    assert_same(*exported_and_cast(saved, tmp_path, "bfloat16"))


def test_a_model_converts_inside_another_with_wrappers_and_options(tmp_path):
    saved, model = (build("LlavaForConditionalGeneration", seed) for seed in (0, 1))
    saved.save_pretrained(tmp_path)
    tower = model.model.vision_tower
    model.model.vision_tower = checkpoint_wrapper(tower)
    outer = nn.DataParallel(nn.ModuleDict({"net": model, "value": nn.Linear(2, 1)}))
    adapt = {"net.lm_head": torch.neg}
    tk.load_weights(outer, tmp_path, rename={"": "net."}, adapt=adapt, strict=True, ignore="value")
    saved.lm_head.weight.data.neg_()
    assert_same(model, saved)


def test_experts_that_do_not_fit_are_named_and_change_nothing(tmp_path):
    build("MixtralForCausalLM", 0).save_pretrained(tmp_path)
    weights, model = load_file(tmp_path / "model.safetensors"), build("MixtralForCausalLM", 1)
    expert = "model.layers.1.block_sparse_moe.experts.11"
    with pytest.raises(ValueError, match=r"down_proj: \(11, 32, 24\) in the source, \(12,"):
        tk.load_weights(model, weights, drop=expert, strict=True)
    with pytest.raises(ValueError, match="cannot make model.layers.1.mlp.experts.gate_up_proj"):
        tk.load_weights(model, weights, drop=f"{expert}.w1")
    assert_same(model, build("MixtralForCausalLM", 1))


def load_sharded(folder, names):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (3,))
    for name in names:
        model = build(name, 1)
        for module in reversed(list(model.modules())):
            if isinstance(module, transformers.PreTrainedModel):
                fully_shard(module, mesh=mesh)
        tk.load_weights(model, folder / name, strict=True)
        whole = {key: parameter.full_tensor() for key, parameter in model.named_parameters()}
        torch.testing.assert_close(whole, dict(build(name, 0).named_parameters()), rtol=0, atol=0)


def test_each_rank_takes_its_shard_of_renamed_and_merged_tensors(tmp_path):
    names = "MixtralForCausalLM", "ViTForImageClassification"
    for name in names:
        build(name, 0).save_pretrained(tmp_path / name)
    run_ranks(load_sharded, 3, tmp_path, names)
