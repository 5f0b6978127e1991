"""`mlxglm.load`: the model and tokenizer in the shapes that mlx-lm and other MLX apps expect."""

import os
from collections.abc import Mapping
from typing import Any

from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.errors import SettingsError
from mlxglm.formats.opening import read_config
from mlxglm.hub.locate import locate
from mlxglm.loading.build import load_model
from mlxglm.mlx_lm_adapter.arguments import model_config_of, tokenizer_attributes
from mlxglm.mlx_lm_adapter.cache import register
from mlxglm.mlx_lm_adapter.model import Model
from mlxglm.settings import AttentionMode, Backend, KvDtype, Settings, parse_switch
from mlxglm.sizes import parse_size
from mlxglm.system.awake import Awake


def load(
    path_or_hf_repo: str | os.PathLike[str],
    tokenizer_config: Mapping[str, Any] | None = None,
    model_config: Mapping[str, Any] | None = None,
    adapter_path: str | os.PathLike[str] | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    memory_budget: str | int | None = None,
    context_length: int | None = None,
    mtp: str | bool = Settings.mtp,
    expert_slots: int | None = None,
    backend: Backend = Settings.backend,
    kv_dtype: KvDtype = Settings.kv_dtype,
    attention: AttentionMode = Settings.attention,
    keep_warm: bool = Settings.keep_warm,
) -> tuple[Any, ...]:
    """A model and tokenizer that work with mlx-lm's helpers, from a path, a downloaded Hub id, or "demo".

    The positional arguments are `mlx_lm.load`'s. `lazy` and `trust_remote_code` change nothing.
    """
    if adapter_path is not None:
        raise SettingsError("adapter_path is not supported, since the weights stay on disk. Load a fused checkpoint.")
    if parse_switch(mtp) not in ("auto", "off"):
        raise SettingsError("mlx-lm's loop cannot draft with the MTP head. Leave out mtp, or use `mlxglm serve`.")
    settings = Settings(
        memory_budget=None if memory_budget is None else parse_size(memory_budget, "memory_budget"),
        context_length=context_length,
        mtp="off",
        expert_slots=expert_slots,
        backend=backend,
        kv_dtype=kv_dtype,
        attention=attention,
        keep_warm=keep_warm,
    )
    location = locate(os.fspath(path_or_hf_repo), revision)
    read_config(location)  # First, so that another model is not reported as a wrong tokenizer.
    chat = ChatTokenizer(location)
    config, attributes = model_config_of(location, chat, model_config), tokenizer_attributes(chat, tokenizer_config)
    with Awake():
        model = Model(load_model(location, settings))
    from mlxglm.mlx_lm_adapter.tokenizer import Tokenizer  # Only now, since importing mlx-lm takes seconds.

    register()
    tokenizer = Tokenizer(chat, os.fspath(path_or_hf_repo))
    for name, value in attributes.items():
        setattr(tokenizer, name, value)
    tokenizer.eos_token_ids = {*config["eos_token_id"], tokenizer.eos_token_id}
    return (model, tokenizer, config) if return_config else (model, tokenizer)
