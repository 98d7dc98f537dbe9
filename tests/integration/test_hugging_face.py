"""Exports that transformers opens, and load_weights on transformers, peft and timm models."""

import json
import logging

import peft
import pytest
import torch
import transformers

import tk_all as tk
from ranks import run_ranks
from tk_ckpt._cli import main as tk_ckpt

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])


def llama(seed=0, tied=True, **options):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=2, tie_word_embeddings=tied, **options
    )
    return transformers.LlamaForCausalLM(config).eval()


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits


def warnings_in(caplog):
    records = caplog.record_tuples
    return "".join(
        text for name, level, text in records if name == "tk.ckpt" and level > logging.INFO
    )


def save(directory, **state):
    with tk.Checkpointer(directory, state) as checkpoints:
        checkpoints.save(1)


def opened_export(model, run, entry, *options, **loading):
    out = run / "export"
    assert tk_ckpt(["export", str(run), entry, f"{out}/", *options]) == 0
    model.config.save_pretrained(out)
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(
        out, output_loading_info=True, **loading
    )
    assert not any(report.values())
    return opened


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", ["5GB", "4KB"])
def test_from_pretrained_opens_an_export_with_the_live_models_logits(tied, size, tmp_path):
    model = llama(tied=tied)
    save(tmp_path / "checkpoints", model=model, ema=tk.EMA(model))
    opened = opened_export(model, tmp_path, "model", "--max-shard-size", size)
    assert (opened.lm_head.weight is opened.model.embed_tokens.weight) == tied
    torch.testing.assert_close(logits(opened), logits(model), rtol=0, atol=1e-7)

    opened = opened_export(model, tmp_path, "ema", "--max-shard-size", size, "--dtype", "bfloat16")
    assert opened.dtype == torch.bfloat16
    for parameter in model.parameters():  # transformers keeps the rotary buffer in float32.
        parameter.data = parameter.data.bfloat16()
    assert torch.equal(logits(opened), logits(model))
    if size == "4KB":
        index = json.loads((tmp_path / "export" / "model.safetensors.index.json").read_text())
        assert index["metadata"]["total_size"] == 2 * model.num_parameters()


def _save_sharded(directory, model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    save(directory, model=fully_shard(model, mesh=init_device_mesh("cpu", (3,))))


def test_a_checkpoint_of_fsdp_exports_with_its_tied_weight_once(tmp_path):
    model = llama()
    # The ranks get the same tensors in plain modules, which spares them transformers' import.
    plain = torch.nn.Sequential()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        *path, leaf = name.split(".")
        module = plain
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, parameter)
    run_ranks(_save_sharded, 3, tmp_path / "checkpoints", plain)
    opened = opened_export(model, tmp_path, "model", "--max-shard-size", "4KB")
    torch.testing.assert_close(logits(opened), logits(model), rtol=0, atol=1e-7)
    assert "lm_head" not in (tmp_path / "export" / "model.safetensors.index.json").read_text()


def bert(seed=0):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.BertForMaskedLM(config).eval()


@pytest.mark.parametrize("build", [llama, bert])
def test_a_model_from_the_meta_device_gets_the_buffers_that_no_file_has(build, tmp_path, caplog):
    trained = build()
    trained.save_pretrained(tmp_path)
    with torch.device("meta"):
        meta, emptied = build(), build()
    emptied.to_empty(device="cpu").tie_weights()
    for buffer in emptied.buffers():
        buffer.fill_(3)  # Reused memory may hold anything, the right values included.
    sound = build(1), build(1).bfloat16().float()
    for model in (*sound, meta, emptied):
        assert warnings_in(caplog) == ""
        before = torch.get_rng_state()
        tk.load_weights(model, tmp_path, strict=True)
        assert torch.equal(torch.get_rng_state(), before)
        assert model is sound[1] or torch.equal(logits(model), logits(trained))
    assert "as needed after to_empty()" in warnings_in(caplog)


def test_a_head_that_to_empty_has_untied_is_named(caplog):
    with torch.device("meta"):
        model = llama()
    tk.load_weights(model.to_empty(device="cpu"), llama().state_dict(), strict=True)
    assert "lm_head.weight. Call model.tie_weights()" in warnings_in(caplog)


def test_rotary_frequencies_that_a_script_has_changed_stay(caplog):
    for changed, ignore in [(1, ()), (2, "model.rotary_emb.inv_freq")]:
        rotary = (model := llama()).model.rotary_emb
        for buffer in [rotary.inv_freq, rotary.original_inv_freq][:changed]:
            buffer /= 4
        tk.load_weights(model, llama(1).state_dict(), ignore=ignore)
        assert torch.equal(rotary.inv_freq, llama().model.rotary_emb.inv_freq / 4)
    assert warnings_in(caplog) == ""


LORA = {"r": 2, "target_modules": ["q_proj", "v_proj"]}
ADAPTERS = {
    "LoRA": lambda: peft.LoraConfig(**LORA),
    "DoRA": lambda: peft.LoraConfig(**LORA, use_dora=True),
    "a trained head": lambda: peft.LoraConfig(**LORA, modules_to_save=["lm_head"]),
    "an embedding": lambda: peft.LoraConfig(r=2, target_modules=["embed_tokens"]),
    "new tokens": lambda: peft.LoraConfig(**LORA, trainable_token_indices=[1, 4]),
    "IA3": lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]),
    "a prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}


def saved_adapter(folder, config, **options):
    """Save an adapter with random values, and return its logits."""
    model = peft.get_peft_model(llama(tied=False), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    model.save_pretrained(folder, save_embedding_layers=False, **options)
    return logits(model)


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_peft_adapter_loads_strictly_and_gives_its_logits(kind, tmp_path, caplog):
    expected = saved_adapter(tmp_path, ADAPTERS[kind]())
    model = peft.get_peft_model(llama(tied=False), ADAPTERS[kind](), adapter_name="mine")
    assert not torch.equal(logits(model), expected)
    tk.load_weights(torch.nn.DataParallel(model), tmp_path, strict=True)
    assert torch.equal(logits(model), expected)
    assert warnings_in(caplog) == ""


def test_an_adapter_goes_into_an_injected_model_and_into_the_active_one_of_two(tmp_path):
    expected = saved_adapter(tmp_path, ADAPTERS["LoRA"](), safe_serialization=False)
    torch.save({}, tmp_path / "training_args.bin")
    injected = peft.inject_adapter_in_model(ADAPTERS["LoRA"](), llama(tied=False))
    two = peft.get_peft_model(llama(tied=False), ADAPTERS["LoRA"]())
    two.add_adapter("mlp", ADAPTERS["LoRA"]())  # Also the name of a layer.
    two.set_adapter("mlp")
    for model in (injected, two):
        assert len(tk.load_weights(model, tmp_path, strict=True).loaded) == 8
        assert torch.equal(logits(model), expected)
    two.set_adapter("default")
    assert torch.equal(logits(two), logits(llama(tied=False)))
    two.base_model.set_adapter(["default", "mlp"])
    with pytest.raises(ValueError, match="set_adapter"):
        tk.load_weights(two, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_alpha": 32}, "lora_alpha=8, and the model has 32"),
        ({"use_rslora": True}, "use_rslora=False, and the model has True"),
        ({"r": 4}, r"\(2, 16\) in the source, \(4, 16\) in the model"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "4 missing.*k_proj"),
        ({"target_modules": ["q_proj"]}, "4 unexpected.*v_proj"),
    ],
)
def test_an_adapter_of_another_config_is_refused(change, message, tmp_path):
    saved_adapter(tmp_path, ADAPTERS["LoRA"]())
    model = peft.get_peft_model(llama(tied=False), peft.LoraConfig(**LORA | change))
    with pytest.raises(ValueError, match=message):
        tk.load_weights(model, tmp_path / "adapter_model.safetensors", strict=True)
    assert torch.equal(logits(model), logits(llama(tied=False)))


def test_another_scale_is_refused_without_strict_too_but_not_for_bare_tensors(tmp_path):
    saved_adapter(tmp_path, ADAPTERS["LoRA"]())
    model = peft.get_peft_model(llama(tied=False), peft.LoraConfig(**LORA, lora_alpha=32))
    with pytest.raises(ValueError, match="lora_alpha=8.*as a mapping"):
        tk.load_weights(model, tmp_path)
    assert len(tk.load_weights(model, peft.load_peft_weights(str(tmp_path))).loaded) == 8


def test_a_whole_peft_models_own_state_dict_still_counts_its_base(tmp_path):
    model = peft.get_peft_model(llama(tied=False), ADAPTERS["LoRA"]())
    report = tk.load_weights(model, model.state_dict(), drop="base_model.model.lm_head")
    assert report.missing == ["base_model.model.lm_head.weight"]


def test_adapt_resizes_a_position_embedding_as_timm_does():
    from timm.layers import resample_abs_pos_embed
    from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn

    def vit(size):
        return VisionTransformer(size, 8, embed_dim=8, depth=1, num_heads=1)

    published, model = vit(16).state_dict(), vit(32)
    adapt = {"pos_embed": lambda saved: resample_abs_pos_embed(saved, new_size=(4, 4))}
    tk.load_weights(model, published, adapt=adapt, strict=True)
    expected = checkpoint_filter_fn(published, model)
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)
