"""Secrets stay out of the run's folder, the console and the sinks."""

import json
import os
import shlex
import sys

import pytest
from log_support import attempt, python, warned
from omegaconf import OmegaConf

from tk_log import Run
from tk_log._cli import main

SECRET = "hush-hush 42"
SECRET_NAMES = ["hf_token", "wandb_api_key", "password", "token", "HF-TOKEN", "apiKey", "db_pwd"]
SECRET_NAMES += ["clientSecret", "slack_bot_token", "aws_secret_access_key", "wandb.key", "apikey"]
SECRET_NAMES += ["github_pat", "slack_webhook_url", "api_key_wandb", "token_hf", "smtp_pass"]
OTHER_NAMES = ["max_tokens", "pad_token", "key_dim", "key", "sort_key", "tokenizer", "eos_token"]
OTHER_NAMES += ["token_file", "password_file", "monkey", "author", "passes", "loss_per_token"]
OTHER_NAMES += ["pooling_token", "forward_pass", "num_key_value_heads", "metric_key"]


def stored(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if b"hush" in path.read_bytes()]


def test_a_config_has_its_secrets_masked_at_any_depth_and_nothing_else(tmp_path):
    def config(secret):
        return {
            "copy": f"login {secret}",
            "top": dict.fromkeys(SECRET_NAMES, secret),
            "deep": [{"wandb": {"key": secret}, "api_keys": [secret], "secrets": {"a": secret}}],
            "plain": dict.fromkeys(OTHER_NAMES, "visible"),
            "unset": {"hf_token": None, "password": "", "use_auth_token": True},
            "model": {"token": {"kind": "bpe"}, "think_token": "<think>", "think_end_token": 7},
        }

    attempt(tmp_path, [], config=config(SECRET))
    assert stored(tmp_path) == config("***")


def test_secrets_in_urls_and_in_other_text_are_masked(tmp_path):
    plain = ["s3://bucket/a@b", "http://host:9000/a@b", "a:b@c", "next token: cat"]
    masked = {
        "s3://key:hush/hush+@bucket/run": "s3://***@bucket/run",
        f"https://{'hush' * 6}@host/a.git": "https://***@host/a.git",
        "https://host/a?X-Amz-Signature=hush&x=1": "https://host/a?X-Amz-Signature=***&x=1",
        "https://host/a?token=hush&x=1": "https://host/a?token=***&x=1",
        "tool --api-key hush -v": "tool --api-key *** -v",
        '{"password": "hush hush", "a": 1}': '{"password": "***", "a": 1}',
        "db={user:a,password:hush}": "db={user:a,password:***}",
    }
    attempt(tmp_path, [], config={"plain": plain, "masked": list(masked)})
    assert stored(tmp_path) == {"plain": plain, "masked": list(masked.values())}


@pytest.mark.parametrize("form", ["--{} {}", "--{}={}", "+a.b.{}={}", "--set a.{}={}"])
def test_the_command_has_its_secrets_masked_and_nothing_else(tmp_path, monkeypatch, form):
    def arguments(secret):
        pairs = [(name, secret) for name in SECRET_NAMES] + [(name, "x") for name in OTHER_NAMES]
        words = [word for pair in pairs for word in shlex.split(form.format(*map(repr, pair)))]
        return ["train.py", "--use-token", "--lr", "3", *words]

    monkeypatch.setattr(sys, "argv", arguments(SECRET))
    attempt(tmp_path, [])
    assert shlex.split(stored(tmp_path, "environment.json")["command"])[1:] == arguments("***")


@pytest.mark.parametrize("rank", ["0", "1"])
def test_what_the_script_logs_or_raises_is_masked_too(tmp_path, rank):
    source = """
        import os, sys
        from tk_log import Run
        config = {"password": sys.argv[1], "pin_secret": sys.argv[1][:4]}
        with Run("run", config, sinks=["tensorboard", print]) as run:
            run.logger.warning("%s %s %s", config, sys.argv[1:], os.environ["SERVICE_TOKEN"])
            run.log(1, {"note": sys.argv[3]})
            try:
                raise ConnectionError(config["password"])
            except ConnectionError:
                run.logger.exception("No login")
    """
    variables = os.environ | {"SERVICE_TOKEN": "hush-one", "RANK": rank, "WORLD_SIZE": "2"}
    result = python(tmp_path, source, "hush\\two", "--hf_token", "hush-three", env=variables)
    assert "ConnectionError: ***" in result.stderr
    assert "hush" not in result.stdout + result.stderr
    assert leaks(tmp_path / "run") == []


def test_a_folder_in_which_a_release_stored_secrets_loses_them(tmp_path, caplog, capsys):
    attempt(tmp_path, [1])
    old = {"hf_token": "hush-old", "data": "hush-variable", "lr": 1}
    (tmp_path / "config.json").write_text(json.dumps(old))
    (tmp_path / "run.json").write_text('{"format": 2}')
    (tmp_path / "train.log").write_text('  hf_token: (not set) -> "hush-old"\n')
    assert main(["show", str(tmp_path)]) == 0
    assert "hush-old" not in capsys.readouterr().out
    new = {"hf_token": "hush-new", "data": "${oc.env:DATA}", "lr": 2}
    attempt(tmp_path, [2], config=OmegaConf.create(new))
    assert [line.splitlines()[1:] for line in warned(caplog)] == [["  lr: 1 -> 2"]]
    assert leaks(tmp_path) == []


def test_a_damaged_config_is_kept_without_its_secret(tmp_path):
    (tmp_path / "config.json").write_text("{'password': 'hush',}")
    attempt(tmp_path, [])
    assert (tmp_path / "config.damaged.txt").read_text() == "{'password': '***',}"


def test_omegaconf_reads_no_variable_into_the_config(tmp_path, monkeypatch):
    monkeypatch.setenv("NAME", "hush")
    monkeypatch.setenv("OTHER", "hush-hush")
    job = {"path": "${root}/a", "lr": "${lr}", "all": "${more}", "api_key": "${oc.env:OTHER}"}
    config = OmegaConf.create({"root": "${oc.env:NAME}", "lr": 2, "more": ["${root}"], "job": job})
    expected = {"path": "${oc.env:NAME}/a", "lr": 2, "all": ["${oc.env:NAME}"], "api_key": "***"}
    for given in (config, {"job": config.job}):
        with Run(tmp_path, given) as run:
            run.logger.info(config.job.api_key)
        assert stored(tmp_path)["job"] == expected
    config.job.decoded = "${oc.decode:${root}}"
    attempt(tmp_path, [], config=config)
    assert leaks(tmp_path) == []
    assert config.job.path == "hush/a"
