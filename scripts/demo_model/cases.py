"""The prompts and teacher-forced texts that have expected outputs."""

import json
from dataclasses import dataclass, field

from chat_format import PREFIX, Json, render_head, render_messages, render_prompt, tool_call
from corpus import ADD_TOOL, WEATHER_TOOL, Writer


@dataclass(frozen=True)
class Case:
    name: str
    messages: list[Json] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    enable_thinking: bool = False
    reasoning_effort: str | None = None
    raw: str | None = None  # a plain text prompt in place of messages
    max_new_tokens: int = 256

    @property
    def prompt(self) -> str:
        return self.raw or render_prompt(self.messages, self.tools, self.enable_thinking, self.reasoning_effort)


def user(content: str) -> Json:
    return {"role": "user", "content": content}


def assistant(content: str) -> Json:
    return {"role": "assistant", "content": content}


def story_turns(seed: int, *animals: str) -> list[Json]:
    writer = Writer(seed)
    return [
        m for animal in animals for m in (user(f"Tell me a story about a {animal}."), assistant(writer.story(animal)))
    ]


NOTED = assistant("OK, I will remember that.")
TWO_CITIES = user("What is the weather in Oslo and 北京 for 5 days?")
TWO_CALLS: list[Json] = [
    TWO_CITIES,
    assistant("") | {"tool_calls": [tool_call("get_weather", city=city, days=5) for city in ("Oslo", "北京")]},
    {"role": "tool", "content": '{"sky": "snowy", "temp": 2}'},
    {"role": "tool", "content": '{"sky": "sunny", "temp": 27}'},
]

CASES = (
    Case("hello", [user("Hello!")]),
    Case("identity", [{"role": "system", "content": "You are a helpful assistant."}, user("Who are you?")]),
    Case("sum_thinking", [user("What is 17 + 8?")], enable_thinking=True),
    Case("count_across_topk", [user("Count to 40.")], enable_thinking=True, reasoning_effort="high"),
    Case("repeat_multibyte", [user("Repeat: hello 月亮 café 🦊 velvet 🚀")]),
    Case("chinese_emoji", [user("How do you say family in Chinese?")]),
    Case("story", [user("Tell me a long story about a fox.")]),
    Case("raw_text", raw=PREFIX + "Once upon a time, a brave turtle named"),
    Case("tool_add", [user("Add 123 and 456.")], [WEATHER_TOOL, ADD_TOOL], enable_thinking=True),
    Case("tool_two_calls", [TWO_CITIES], [WEATHER_TOOL, ADD_TOOL]),
    Case("tool_answer", TWO_CALLS, [WEATHER_TOOL, ADD_TOOL]),
    Case(
        "long_recall",
        [
            user("The secret word is velvet."),
            NOTED,
            *story_turns(90_001, "cat", "robot", "whale", "duck", "tiger", "mouse", "dragon", "goat", "bear", "frog"),
            user("What is the secret word?"),
        ],
    ),
    Case(
        "long_story", [*story_turns(90_002, "dog", "wolf", "penguin", "horse"), user("Write a story about a badger.")]
    ),
)

SHORT_TEXT = Case("", [user("Tell me a short story about a frog.")]).prompt + (
    "Once upon a time, a brave frog named Sam lived near the lake. One night, Sam found a silver bell. 🦊"
)


def long_text(seed: int) -> str:
    messages = [
        user("My name is Quinn."),
        NOTED,
        *story_turns(seed, "rabbit", "spider"),
        *TWO_CALLS,
        assistant("It is snowy in Oslo, 2 degrees. It is sunny in 北京, 27 degrees."),
        *story_turns(seed + 1, "squirrel"),
        user("What is my name?"),
        assistant("Your name is Quinn."),
    ]
    return render_head(None, [json.dumps(WEATHER_TOOL["function"])]) + render_messages(messages) + "<|user|>"


LONG_TEXT = long_text(100_030)  # of 60 seeds, one that stays clear of router and indexer ties
