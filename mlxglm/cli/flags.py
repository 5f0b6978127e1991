"""Flags that several commands share. Each group is a function from its flags to the values that they set."""

import inspect
import math
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from mlxglm.api.request import RequestDefaults
from mlxglm.errors import SettingsError
from mlxglm.settings import SERVER_BATCH, Settings, parse_switch
from mlxglm.sizes import GIB, parse_size

T = TypeVar("T")
Values = dict[str, Any]

SERVING: Values = {"batch": SERVER_BATCH}  # the defaults of `serve`, which `fit` plans for
THINKING = "on" if RequestDefaults.thinking else "off"

THINKING_HELP = "Whether the model reasons before it answers."
_MODEL_HELP = "A folder, a GGUF, a name from `fit`, OWNER/NAME[:BUILD], or the tiny `demo`."

Model = Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
OptionalModel = Annotated[
    str | None, typer.Argument(metavar="MODEL", help=f"{_MODEL_HELP} Default: see `mlxglm models list`.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The longest reply. Default: to the end of the context.")
]
Thinking = Annotated[str, typer.Option(metavar="on|off", help=THINKING_HELP)]
ThinkingBudget = Annotated[
    int | None, typer.Option(min=0, metavar="N", help="Close the reasoning after N tokens, so that the answer follows.")
]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")]
KeepReasoning = Annotated[
    bool, typer.Option("--keep-reasoning", help="Keep earlier turns' reasoning in the prompt, so that it stays cached.")
]
SkipBelow = Annotated[
    float,
    typer.Option(
        metavar="G",
        help="Faster and worse: in decoding, leave out uncached experts with under G of the gate weight. 0 is exact.",
    ),
]
ChatTemplate = Annotated[Path | None, typer.Option(metavar="FILE", help="A jinja template to use for chats.")]
CacheDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where prompts are cached. Default: your own cache folder.")
]
NoDiskCache = Annotated[bool, typer.Option("--no-disk-cache", help="Keep prompts, responses and chats in memory only.")]
DataDir = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        envvar="MLXGLM_DATA_DIR",
        help="Where conversations and stored responses are kept. Default: your own data folder.",
    ),
]


def with_groups(**groups: Callable[..., object]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Replace each named parameter of a command by a group's flags, and pass it the group's values."""

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        members = {name: inspect.signature(group).parameters for name, group in groups.items()}

        @wraps(command)
        def run(**given: Any) -> T:
            values = {name: groups[name](**{flag: given.pop(flag) for flag in own}) for name, own in members.items()}
            return command(**given, **values)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        everything = [*own, *(p for parameters in members.values() for p in parameters.values())]
        run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in everything]
        )
        run.__annotations__ = {p.name: p.annotation for p in everything}
        return run

    return decorate


def given_words(context: typer.Context, names: Collection[str], *, absolute: bool = False) -> list[str]:
    """Those of the named options that the user gave, as words for another process. `absolute` is for its paths."""
    words = []
    for flag in context.command.params:
        if flag.name in names and (given := context.params[flag.name]) != flag.default:
            for value in given if isinstance(given, list | tuple) else [given]:
                word = (flag.secondary_opts if value is False else flag.opts)[0]
                if absolute and flag.metavar in ("DIR", "FILE"):
                    value = Path(value).expanduser().absolute()
                words.append(word if isinstance(value, bool) else f"{word}={value}")
    return words


def model_flags(
    memory_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The most memory to use, such as 25GiB. Default: what is safe.")
    ] = None,
    context_length: Annotated[
        int | None, typer.Option("--context-length", "--ctx", metavar="N", help="Tokens of prompt and reply together.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(metavar="N", help=f"The most requests that decode together. `serve`: {SERVER_BATCH}.")
    ] = None,
    mtp: Annotated[
        str, typer.Option(metavar="auto|on|off", help="Draft with the model's own MTP head.")
    ] = Settings.mtp,
    draft_kind: Annotated[
        str, typer.Option(metavar="auto|mtp|ngram", help="Draft with the head, by copying from the prompt, or both.")
    ] = Settings.draft_kind,
    num_draft_tokens: Annotated[
        int, typer.Option(metavar="N", help="The head's depth; 0 turns all drafts off.")
    ] = Settings.num_draft_tokens,
    expert_slots: Annotated[
        int | None, typer.Option(metavar="N", help="The most experts to cache, all layers together.")
    ] = None,
    kv_dtype: Annotated[
        str, typer.Option(metavar="float16|float32", help="Of the attention cache.")
    ] = Settings.kv_dtype,
    attention: Annotated[
        str, typer.Option(metavar="auto|dense", help="dense ignores the indexer, and the MTP head's window.")
    ] = Settings.attention,
    backend: Annotated[
        str, typer.Option(metavar="auto|metal|cpu|reference", help="Which kernels to use.")
    ] = Settings.backend,
    no_wire: Annotated[
        bool, typer.Option("--no-wire", help="Leave memory unwired, if a Mac has had a kernel panic under MLX.")
    ] = False,
    keep_warm: Annotated[
        bool, typer.Option(help="On mains power, keep the GPU's clocks up while a request waits for the disk.")
    ] = Settings.keep_warm,
    mirror: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Copies of some shards on another drive. Repeatable.")
    ] = None,
) -> Values:
    return {
        "memory_budget": None if memory_budget is None else parse_size(memory_budget, "--memory-budget"),
        "context_length": context_length,
        **({} if batch is None else {"batch": batch}),  # Each command has its own default.
        "mtp": parse_switch(mtp),
        "draft_kind": draft_kind.lower(),
        "num_draft_tokens": num_draft_tokens,
        "expert_slots": expert_slots,
        "kv_dtype": kv_dtype.lower(),
        "attention": attention.lower(),
        "backend": backend.lower(),
        "wire": not no_wire,
        "keep_warm": keep_warm,
        "mirrors": tuple(folder.expanduser() for folder in mirror or ()),
    }


def cache_flags(
    cache_dir: CacheDir = None,
    cache_size: Annotated[
        str, typer.Option(metavar="SIZE", help="The most disk that cached prompts take.")
    ] = f"{Settings.cache_size // GIB}GiB",
    no_disk_cache: NoDiskCache = False,
) -> Values:
    return {
        "cache_dir": cache_dir and cache_dir.expanduser(),
        "cache_size": parse_size(cache_size, "--cache-size"),
        "prompt_cache": "memory" if no_disk_cache else "disk",
    }


def sampling_flags(
    temperature: Annotated[
        float | None, typer.Option("--temperature", "--temp", min=0, max=2, metavar="T", help="0 is greedy.")
    ] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, metavar="P", help="Keep this much probability.")] = None,
    top_k: Annotated[int | None, typer.Option(min=-1, metavar="K", help="Keep this many tokens; 0 keeps all.")] = None,
    min_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Keep tokens at least P times as likely as the best."),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(
            "--repetition-penalty", "--repeat-penalty", min=0.01, max=100, metavar="R", help="Against loops; 1 is off."
        ),
    ] = None,
    repetition_context_size: Annotated[
        int | None, typer.Option(min=1, max=1 << 31, metavar="N", help="That penalty sees only the last N tokens.")
    ] = None,
    presence_penalty: Annotated[
        float | None, typer.Option(min=-2, max=2, metavar="P", help="Lowers the logit of a token that the reply has.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, typer.Option(min=-2, max=2, metavar="P", help="The same, for each time that the reply has it.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes sampling repeatable; -1 is random.")] = None,
) -> Values:
    """The sampling values that were given. The checkpoint has the defaults for the others."""
    values = {name: value for name, value in locals().items() if value is not None}
    for name, value in values.items():
        if isinstance(value, float) and math.isnan(value):  # It passes any range.
            raise SettingsError(f"--{name.replace('_', '-')} must be a number.")
    return values


@with_groups(values=model_flags, caching=cache_flags)
def run_flags(values: Values, caching: Values, skip_below: SkipBelow = Settings.skip_below) -> Values:
    """The `Settings` of a command that generates replies."""
    return values | caching | {"skip_below": skip_below}


RUN_FLAGS = set(inspect.signature(run_flags).parameters)


@with_groups(sampling=sampling_flags)
def request_flags(
    sampling: Values,
    max_tokens: MaxTokens = None,
    thinking: Thinking = THINKING,
    thinking_budget: ThinkingBudget = None,
    keep_reasoning: KeepReasoning = False,
) -> Values:
    """The `RequestDefaults` of a server or a batch."""
    return locals() | {"thinking": is_on(thinking, "--thinking")}


def is_on(value: str, flag: str) -> bool:
    if (word := parse_switch(value)) not in ("on", "off"):
        raise SettingsError(f"{flag} must be on or off, not {value!r}.")
    return word == "on"
