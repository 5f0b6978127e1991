"""`mlxglm.load`, called as apps call `mlx_lm.load`."""

import inspect
import json
import shutil
import subprocess
import sys

import mlx_lm
import pytest

import mlxglm
from mlxglm.errors import CheckpointError, SettingsError
from mlxglm.formats.config import parse_config
from mlxglm.formats.opening import open_checkpoint
from mlxglm.hub.locate import DEMO_FOLDER
from tests.paths import CHECKPOINTS

COUNT = [{"role": "user", "content": "Count to 5."}]


def reply(model, tokenizer):
    return mlx_lm.generate(model, tokenizer, tokenizer.apply_chat_template(COUNT, add_generation_prompt=True))


def test_the_signature_starts_with_mlx_lms():
    theirs, ours = (
        [(p.name, p.kind, p.default) for p in inspect.signature(load).parameters.values()]
        for load in (mlx_lm.load, mlxglm.load)
    )
    assert ours[: len(theirs)] == theirs


def test_arguments_that_change_nothing():
    harmless = {"trust_remote_code": True, "chat_template": None}
    model, tokenizer, config = mlxglm.load("demo", harmless, {"hidden_size": 128}, None, True, True, "v1", True)
    assert reply(model, tokenizer) == "1, 2, 3, 4, 5."
    stops = {"eos_token_id": sorted(tokenizer.eos_token_ids)}
    assert config == json.loads((DEMO_FOLDER / "config.json").read_text()) | stops


def test_a_ggufs_config_describes_the_same_model():
    *_, config = mlxglm.load(path_or_hf_repo=CHECKPOINTS["mini-gguf"], return_config=True)
    assert parse_config(json.loads(json.dumps(config))) == open_checkpoint(CHECKPOINTS["mini-gguf"]).config


def test_stop_tokens_and_a_template_are_honoured(tokenizer):
    (comma,) = tokenizer.encode(",")
    assert reply(*mlxglm.load("demo", tokenizer_config={"eos_token": ","})) == "1"
    assert reply(*mlxglm.load("demo", model_config={"eos_token_id": comma})) == "1"
    _, own = mlxglm.load("demo", {"chat_template": "Q: {{ messages[-1].content }}", "padding_side": "left"})
    assert (own.apply_chat_template(COUNT, tokenize=False), own.padding_side) == ("Q: Count to 5.", "left")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"adapter_path": "adapters"}, "adapter_path"),
        ({"mtp": "on"}, "mtp"),
        ({"model_config": {"num_experts_per_tok": 1}}, "num_experts_per_tok"),
        ({"model_config": {"eos_token_id": "two"}}, "eos_token_id"),
        ({"tokenizer_config": {"add_prefix_space": True}}, "add_prefix_space"),
        ({"tokenizer_config": {"eos_token": "<|im_end|>"}}, "eos_token"),
        ({"tokenizer_config": "left"}, "tokenizer_config"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(arguments, name):
    with pytest.raises(SettingsError, match=name):
        mlxglm.load("demo", **arguments)


def test_a_folder_named_demo_never_borrows_the_demos_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DEMO_FOLDER, "demo", ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(CheckpointError, match=r"tokenizer\.json"):
        mlxglm.load("./demo")


def test_the_chat_tokenizer_takes_loads_names_without_mlx(tmp_path, monkeypatch):
    (tmp_path / "glm").symlink_to(CHECKPOINTS["mini-gguf"])
    monkeypatch.setenv("HOME", str(tmp_path))
    code = (
        "import sys; from mlxglm.chat import ChatTokenizer\n"
        "print(ChatTokenizer('demo').size, ChatTokenizer('~/glm').size, 'mlx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2048 2048 False\n"
