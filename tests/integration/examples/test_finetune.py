from safetensors.torch import load_file

from scripts import Kill, assert_same_run, tiny_finetuning, train, weight_bytes


def test_killed_finetuning_resumes_exactly_with_batchnorm_frozen(tmp_path):
    options = tiny_finetuning(tmp_path)
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    train("finetune.py", unbroken, *options)
    train("finetune.py", killed, *options, kill=Kill(6, "durable"))
    train("finetune.py", killed, *options, "--workers", 2)
    assert_same_run(unbroken, killed)

    before = load_file(tmp_path / "weights.safetensors")
    after = weight_bytes(killed)
    assert after["bn1.running_mean"] == before["bn1.running_mean"].numpy().tobytes()
    assert after["conv1.0.weight"] != before["conv1.0.weight"].numpy().tobytes()
    assert len(after["fc.bias"]) == 3 * 4  # Three classes, in float32.
