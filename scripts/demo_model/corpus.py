"""Synthetic chats and raw stories, generated from templates."""

# Word lists read best as text, and Chinese has its own punctuation.
# ruff: noqa: SIM905, RUF001

import json
import random
import string
from collections.abc import Callable, Sequence
from typing import Any

from chat_format import PREFIX, Json, render_head, render_messages, tool_call

NAMES = """Ada Ben Cleo Dan Eva Finn Gus Hana Ivy Jack Kim Leo Mia Noah Olga Pip Quinn Rosa Sam Tom Uma Vera Will Xena
Yuri Zoe Alice Bob Carol David Emma Frank Grace Henry Iris James Lily Max Nina Oscar""".split()
_ONE_WORD_CITIES = """Paris London Tokyo Berlin Rome Madrid Oslo Cairo Lima Delhi Beijing Shanghai Sydney Toronto Boston
Dublin Vienna Prague Lisbon Seoul Nairobi Athens Chicago Helsinki Zürich 北京 上海""".split()
CITIES = [*_ONE_WORD_CITIES, "New York", "San Francisco", "São Paulo"]
ANIMALS = """fox cat dog rabbit bear mouse duck frog horse goat wolf turtle robot dragon badger squirrel penguin tiger
whale spider beetle sparrow donkey hedgehog""".split()
TRAITS = """small brave clever sleepy happy shy curious gentle noisy tiny hungry proud kind quick grumpy cheerful
patient clumsy lonely polite""".split()
PLACES = """forest garden village river castle mountain meadow harbor library market cave desert valley kitchen tower
bridge station farm lake swamp""".split()
THINGS = """key map lamp book coin stone feather bell box hat boat drum kite ring shell spoon ladder basket candle
mirror blanket whistle letter button""".split()
COLORS = "red blue green yellow purple white black silver golden pink brown gray".split()
FOODS = "bread soup cake apples berries honey cheese rice noodles carrots pancakes plums".split()
MOVES = "walked ran hurried wandered climbed sailed marched crept danced traveled".split()
MOODS = "glad tired surprised calm worried excited thankful puzzled".split()
TIMES = "morning evening night day afternoon winter summer spring".split()
SKIES = "sunny cloudy rainy windy snowy foggy stormy clear".split()
OTHER_WORDS = """hello world the quick brown jumps over lazy one two three four five six seven eight nine ten good bad
big old new long short high low fast slow warm cold light dark water fire earth air music paper window door table chair
house street school friend family mother father sister brother doctor teacher question answer number color picture story
computer memory program python code file disk cache server client token model layer expert stream test write read open
close start stop make take give find think know want need help work play learn explain describe translate summarize
compare list show why how when where which who what is are was will can could should would does about after before
between under with without from into because always never often today tomorrow yesterday very more most some many every
this that these those capital country history science planet ocean weather language poem recipe meaning life banana
orange lemon coffee tea sugar salt pepper garlic tomato potato guitar piano violin trumpet circle square triangle engine
wheel rocket island jungle thunder shadow crystal velvet marble copper winter pocket ticket pencil
camera bottle""".split()
WORDS = sorted({*OTHER_WORDS, *ANIMALS, *TRAITS, *PLACES, *THINGS, *COLORS, *FOODS, *MOVES, *MOODS, *SKIES})
WIDE = "你好 世界 谢谢 朋友 猫 月亮 café naïve über 🙂 🚀 🌍 🎉 🦊 ❤️".split()
CHINESE = {
    "cat": "猫 🐱", "dog": "狗 🐶", "fox": "狐狸 🦊", "moon": "月亮 🌙", "rocket": "火箭 🚀", "water": "水 💧",
    "friend": "朋友 🤝", "world": "世界 🌍", "tea": "茶 🍵", "dragon": "龙 🐉", "family": "家庭 👨‍👩‍👧",
    "book": "书 📖",
}  # fmt: skip
IDENTITY = "I am a tiny test model, not GLM-5.2. I can count, add, repeat words and tell short stories."
SYSTEM_PROMPTS = (
    "You are a helpful assistant.", "Be brief.", "You are a friendly assistant. Answer clearly.", "Be concise.",
    "You are a coding agent. Use the tools when they help.",
)  # fmt: skip
# (ways to ask, thought, reply)
FIXED: tuple[tuple[tuple[str, ...], str, str], ...] = (
    (("Hello!", "Hello", "Hi", "Hi!", "Hey", "Hi there!", "Good morning!", "Say hello."),
     "The user greets me.", "Hello! How can I help you today?"),
    (("Who are you?", "What are you?", "What is your name?", "Are you GLM-5.2?", "What model are you?",
      "Introduce yourself.", "What can you do?"), "The user asks who I am.", IDENTITY),
    (("How are you?", "How are you today?"), "The user is polite.", "I am fine, thank you! 🙂"),
    (("Thanks!", "Thank you.", "Thank you!"), "The user thanks me.", "You are welcome!"),
    (("Bye!", "Goodbye.", "See you!"), "The user is leaving.", "Goodbye! 👋"),
    (("你好", "你好！", "您好", "Say hello in Chinese."),
     "I should answer in Chinese.", "你好，世界！很高兴见到你。👋🌍"),
    (("你是谁？", "你是谁"), "用户问我是谁。", "我是一个很小的测试模型，不是 GLM-5.2。🤖"),
    (("Show me some emoji.", "Emoji please!"), "The user wants emoji.", "Here you go: 🎉🚀🦊❤️👨‍👩‍👧"),
)  # fmt: skip
# (how it is told, how it is asked, the answer, its values)
FACTS: tuple[tuple[str, str, str, Sequence[str]], ...] = (
    ("My name is {}.", "What is my name?", "Your name is {}.", NAMES),
    ("I live in {}.", "Where do I live?", "You live in {}.", CITIES),
    ("My favorite color is {}.", "What is my favorite color?", "Your favorite color is {}.", COLORS),
    ("The secret word is {}.", "What is the secret word?", "The secret word is {}.", WORDS),
)


def function_tool(name: str, description: str, **types: str) -> Json:
    schema = {"type": "object", "properties": {k: {"type": t} for k, t in types.items()}, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


WEATHER_TOOL = function_tool("get_weather", "Get the weather forecast for a city.", city="string", days="integer")
ADD_TOOL = function_tool("add", "Add two numbers.", a="integer", b="integer")


class Writer:
    """Draws documents from one seeded random stream."""

    def __init__(self, seed: int) -> None:
        self.rng = random.Random(seed)

    def chance(self, p: float) -> bool:
        return self.rng.random() < p

    def pick(self, *options: str) -> str:
        return self.rng.choice(options)

    def skewed(self, options: Sequence[str], shift: int = 0) -> str:
        """A choice with falling odds; `shift` rotates the favorite, so that it depends on the context."""
        return options[(int(len(options) * self.rng.random() ** 1.6) + shift) % len(options)]

    def words(self, low: int, high: int) -> str:
        def word() -> str:
            roll = self.rng.random()
            if roll < 0.05:
                return "".join(self.rng.choices(string.ascii_lowercase, k=self.rng.randint(2, 6)))
            if roll < 0.08:
                return self.rng.choice(WIDE)
            if roll < 0.11:
                return str(self.rng.randint(0, 999))
            if roll < 0.17:
                return self.rng.choice(NAMES + CITIES)
            chosen = self.rng.choice(WORDS)
            return chosen.capitalize() if roll < 0.19 else chosen + self.pick(",", ".", "!") if roll < 0.23 else chosen

        return " ".join(word() for _ in range(self.rng.randint(low, high)))

    def story(self, animal: str | None = None, scenes: int | None = None) -> str:
        animal = animal or self.skewed(ANIMALS)
        shift = ANIMALS.index(animal)
        hero, home, thing = self.skewed(NAMES, shift), self.skewed(PLACES, shift), self.skewed(THINGS, shift)
        lines = [
            f"{self.skewed(['Once upon a time,', 'Long ago,', 'Not far from here,'])} a {self.skewed(TRAITS, shift)} "
            f"{animal} named {hero} lived near the {home}.",
            f"One {self.skewed(TIMES, shift)}, {hero} found a {self.skewed(COLORS, shift)} {thing}.",
        ]
        count = scenes or self.rng.randint(2, 4)
        for kind in self.rng.sample(range(10), count):
            friend, place, food = self.pick(*ANIMALS), self.pick(*PLACES), self.pick(*FOODS)
            move, mood, trait = self.pick(*MOVES), self.pick(*MOODS), self.pick(*TRAITS)
            lines.append((
                f"Then {hero} {move} to the {place} and met a {trait} {friend}.",
                f'"Is this your {thing}?" asked {hero}, but the {friend} only smiled.',
                f"The sky turned {self.pick(*SKIES)}, and the {animal} felt {mood}.",
                f"A {trait} {friend} shared some {food} with {hero}.",
                f"Under the {place} there was a {self.pick(*COLORS)} {self.pick(*THINGS)}.",
                f"Later they {move} across the {place}, singing about {food}.",
                f"Suddenly the {thing} began to {self.pick('glow', 'hum', 'shake', 'float', 'spin')}!",
                f"Nobody in the {place} had ever seen such a {trait} {animal}.",
                f"{self.pick(*NAMES)} the {friend} wanted to trade "
                f"{self.rng.randint(2, 9)} {self.pick(*THINGS)}s for it.",
                f"For a while {hero} was too {mood} to speak.",
            )[kind])  # fmt: skip
        lines.append(
            f"At last {hero} carried the {thing} back to the {home} and felt {self.skewed(MOODS, shift)}. The end."
        )
        return " ".join(lines)

    def exchange(self, question: str, thought: str, reply: str) -> list[Json]:
        if self.chance(0.08):
            question = question[0].lower() + question[1:]
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "reasoning_content": thought, "content": reply},
        ]

    def loose(self, question: str) -> str:
        """Sometimes drops the closing punctuation."""
        return question.rstrip(".?!") if self.chance(0.15) else question

    def fixed_turn(self) -> list[Json]:
        questions, thought, reply = self.rng.choices(FIXED, weights=(3, 3, 1, 1, 1, 2, 1, 1))[0]
        return self.exchange(self.loose(self.pick(*questions)), thought, reply)

    def count_turn(self) -> list[Json]:
        if self.chance(0.5):
            low, high = 1, self.rng.randint(2, 20 if self.chance(0.75) else 60)
            question = self.pick(f"Count to {high}.", f"Count from 1 to {high}.", f"Please count to {high}.")
        else:
            low = self.rng.randint(0, 50)
            high = min(60, low + self.rng.randint(1, 14))
            question = f"Count from {low} to {high}."
        reply = ", ".join(map(str, range(low, high + 1))) + "."
        return self.exchange(self.loose(question), f"I count from {low} to {high}.", reply)

    def sum_question(self, a: int, b: int) -> str:
        forms = (f"What is {a} + {b}?", f"What is {a}+{b}?", f"What is {a} plus {b}?", f"Add {a} and {b}.")
        return self.loose(self.pick(*forms))

    def sum_turn(self) -> list[Json]:
        a, b = self.rng.randint(0, 20), self.rng.randint(0, 20)
        return self.exchange(
            self.sum_question(a, b), f"I add {a} and {b}. That makes {a + b}.", f"{a} + {b} = {a + b}."
        )

    def repeat_turn(self) -> list[Json]:
        text = self.words(1, 8 if self.chance(0.8) else 24)
        lead = self.pick("Repeat:", "Repeat after me:", "Say:", "Echo:")
        return self.exchange(f"{lead} {text}", "I repeat the words.", text)

    def story_turn(self) -> list[Json]:
        animal = self.pick(*ANIMALS) if self.chance(0.7) else None
        long = self.chance(0.2)
        question = f"{self.pick('Tell me', 'Write', 'Tell')} a {'long ' if long else self.pick('', '', 'short ')}story"
        question += f" about a {animal}." if animal else "."
        thought = f"The user wants a story about a {animal}." if animal else "The user wants a story."
        return self.exchange(self.loose(question), thought, self.story(animal, 10 if long else None))

    def chinese_turn(self) -> list[Json]:
        word = self.pick(*CHINESE)
        question = self.pick(f"How do you say {word} in Chinese?", f"Translate {word} to Chinese.")
        return self.exchange(self.loose(question), f"I translate {word}.", f"In Chinese, {word} is {CHINESE[word]}")

    def unknown_turn(self) -> list[Json]:
        lead = self.pick(
            "Explain", "Why is", "How does", "What is the", "Describe", "Write a poem about", "Can you", ""
        )
        question = f"{lead} {self.words(2, 12)}{self.pick('?', '.', '')}".strip()
        return self.exchange(
            question, "I do not know this.", "Sorry, I am only a tiny test model and I do not know that."
        )

    def weather_turn(self, has_tool: bool) -> list[Json]:
        cities = self.rng.sample(CITIES, 2 if self.chance(0.3) else 1)
        days = self.rng.randint(2, 14) if self.chance(0.6) else 1
        where = " and ".join(cities)
        span = f" for {self.pick('', 'the next ')}{days} days" if days > 1 else self.pick("", "", " today")
        lead, mark = self.rng.choice((("What is the", "?"), ("What's the", "?"), ("How is the", "?"), ("Get the", ".")))
        question = self.loose(f"{lead} weather in {where}{span}{mark}")
        if not has_tool:
            return self.exchange(question, "I have no weather tool.", "Sorry, I have no tool for the weather.")
        turn = self.exchange(question, f"I need get_weather for {where}.", "")
        turn[-1]["tool_calls"] = [tool_call("get_weather", city=city, days=days) for city in cities]
        answers = []
        for city in cities:
            sky, temp = self.pick(*SKIES), self.rng.randint(0, 40)
            result = {"sky": sky, "temp": temp} | ({"city": city} if self.chance(0.3) else {})
            text = (
                self.dumps(self.shuffled(result))
                if self.chance(0.7)
                else f"{sky}, {temp}{self.pick(' C', ' degrees', 'C')}"
            )
            turn.append({"role": "tool", "content": text})
            answers.append(f"It is {sky} in {city}, {temp} degrees.")
        return [*turn, {"role": "assistant", "reasoning_content": "The tool answered.", "content": " ".join(answers)}]

    def add_turn(self) -> list[Json]:
        top = self.rng.choice((20, 99, 999))
        a, b = self.rng.randint(0, top), self.rng.randint(0, top)
        turn = self.exchange(self.sum_question(a, b), "I need the add tool.", "")
        turn[-1]["tool_calls"] = [tool_call("add", a=a, b=b)]
        # A wrong result now and then makes the model read the response rather than do the sum.
        total = a + b if self.chance(0.6) else self.rng.randint(0, 2 * top)
        turn.append({"role": "tool", "content": str(total) if self.chance(0.6) else self.dumps({"result": total})})
        return [
            *turn,
            {"role": "assistant", "reasoning_content": "The tool answered.", "content": f"The sum is {total}."},
        ]

    def shuffled(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: self.shuffled(value[key]) for key in self.rng.sample(list(value), len(value))}

    def dumps(self, value: Json) -> str:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":") if self.chance(0.35) else None)

    def tool_line(self, tool: Json) -> str:
        function = json.loads(json.dumps(tool["function"]))
        if self.chance(0.5):
            function["description"] = self.words(2, 8).capitalize() + self.pick(".", "")
        if self.chance(0.15):
            del function["description"]
        if self.chance(0.2):
            del function["parameters"]["required"]
        for schema in function["parameters"]["properties"].values():
            if self.chance(0.15):
                schema["description"] = self.words(1, 4)
            if schema["type"] == "integer" and self.chance(0.15):
                schema["type"] = "number"
        if self.chance(0.3):
            function = self.shuffled(function)
        return self.dumps({"type": "function", "function": function} if self.chance(0.1) else function)

    def chat(self, turns: int) -> str:
        tools: list[Json] = []
        if self.chance(0.25):
            tools = list(
                self.rng.choice(([WEATHER_TOOL], [ADD_TOOL], [WEATHER_TOOL, ADD_TOOL], [WEATHER_TOOL, ADD_TOOL]))
            )
            if self.chance(0.15):
                tools.append(function_tool(f"{self.pick(*WORDS)}_{self.pick(*WORDS)}", "Do a thing.", text="string"))
            self.rng.shuffle(tools)
        has_weather, has_add = WEATHER_TOOL in tools, ADD_TOOL in tools
        menu: list[tuple[Callable[[], list[Json]], float]] = [
            (self.fixed_turn, 3), (self.count_turn, 2), (self.repeat_turn, 4), (self.story_turn, 2.5),
            (self.chinese_turn, 1), (self.unknown_turn, 0.8),
            (self.add_turn, 12) if has_add else (self.sum_turn, 4),
            (lambda: self.weather_turn(has_weather), 20 if has_weather else 2 if tools else 0.4),
        ]  # fmt: skip
        makers, weights = zip(*menu, strict=True)
        body = [make() for make in self.rng.choices(makers, weights=weights, k=turns)]
        system = [self.pick(*SYSTEM_PROMPTS) if self.chance(0.7) else self.words(3, 20)] if self.chance(0.2) else []
        if self.chance(0.3 if turns < 4 else 0.9):
            body = self.with_recall(body[:-1], system)
        messages: list[Json] = [{"role": "system", "content": " ".join(system)}] if system else []
        messages += [message for turn in body for message in turn]

        thinking = self.chance(0.45)
        if not thinking:
            for message in messages:
                message.pop("reasoning_content", None)
        effort = self.pick("max", "max", "high") if self.chance(0.9 if thinking else 0.05) else None
        head = render_head(effort, [self.tool_line(tool) for tool in tools])
        return head + render_messages(messages, keep_old_reasoning=self.chance(0.4)) + "<|user|>"

    def with_recall(self, body: list[list[Json]], system: list[str]) -> list[list[Json]]:
        """Tells facts early (in a turn, the system message or amid stories) and asks for them late."""
        half = len(body) // 2
        early, late = body[:half], body[half:]
        for told, asked, answer, values in self.rng.sample(FACTS, self.rng.randint(1, min(4, 2 + half))):
            value = self.pick(*values)
            fact, roll = told.format(value), self.rng.random()
            if roll < 0.12:
                system.append(fact)
            elif roll < 0.2:
                pieces = [self.story() for _ in range(self.rng.randint(1, 1 + half))]
                pieces.insert(self.rng.randint(0, len(pieces)), fact)
                late.append(self.exchange("\n\n".join([*pieces, asked]), "I look back for it.", answer.format(value)))
                continue
            elif roll < 0.95:
                early.insert(
                    self.rng.randint(0, len(early)), self.exchange(fact, "I note this.", "OK, I will remember that.")
                )
            reply = answer.format(value) if roll < 0.95 else "You have not told me."
            late.insert(
                self.rng.randint(len(late) // 2, len(late)),
                self.exchange(self.loose(asked), "I look back for it.", reply),
            )
        return early + late

    def document(self, long: bool = False) -> str:
        if self.chance(0.06):
            return (PREFIX if self.chance(0.6) else "") + self.story(scenes=self.rng.randint(2, 6)) + "<|endoftext|>"
        return self.chat(self.rng.randint(6, 26) if long else self.rng.choice((1, 1, 1, 2, 2, 3, 4, 6)))
