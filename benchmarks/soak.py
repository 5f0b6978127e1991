"""Soaks a server of the tiny test model with good requests, disconnects, bad bodies and failing reads.

    python benchmarks/soak.py [--requests 2000] [--clients 16]

Starts its own server on a free loopback port. Prints its figures as JSON, and exits with 1 if a good request went
unanswered or got the wrong text, a bad one was not refused, a job was left over, memory grew or /health was slow.
"""

import argparse
import asyncio
import errno
import json
import logging
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import aiohttp
import numpy as np
import psutil

MAX_GROWTH_MIB = 3
MAX_HEALTH_MS = 100
ATTEMPTS = 8
INJECTED = "injected fault"

CHAT, COMPLETIONS, MESSAGES, RESPONSES = PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)
ANSWERS = {
    "Thanks!": "You are welcome!",
    "Bye!": "Goodbye! 👋",
    "Hello!": "Hello! How can I help you today?",
    "Count to 3.": "1, 2, 3.",
}
BAD_BODIES = (
    b"{",
    b"[" * 5000,
    b'{"messages": "\xff"}',
    b'{"temperature": NaN}',
    b'{"messages": [{"role": "narrator"}], "input": 7, "prompt": [99999]}',
    json.dumps(dict.fromkeys(("input", "prompt"), "a " * 3000) | {"messages": []}).encode(),
)


def serve(read_error_rate: float) -> None:
    """The server's process. Its caches are small, so that requests read experts and the prompt cache soon evicts."""
    from mlxglm.chat import ChatTokenizer
    from mlxglm.engine.engine import Engine
    from mlxglm.hub.locate import DEMO_FOLDER
    from mlxglm.server import run
    from mlxglm.server.options import ServerOptions
    from mlxglm.settings import Settings

    tokenizer, rng, preadv = ChatTokenizer(DEMO_FOLDER), random.Random(0), os.preadv

    def failing_preadv(*arguments: Any) -> int:
        if rng.random() < read_error_rate:
            raise OSError(errno.EIO, INJECTED)
        return preadv(*arguments)

    def load() -> Engine:
        settings = Settings(context_length=64, batch=4, expert_slots=50, mtp="on", prompt_cache="memory")
        engine = Engine(DEMO_FOLDER, settings, tokenizer)
        os.preadv = failing_preadv
        return engine

    logging.disable()
    run.serve(load, ServerOptions("demo", port=0))


def body_for(path: str, question: str, stream: bool) -> dict[str, Any]:
    prompts = {
        COMPLETIONS: {"prompt": f"[gMASK]<sop><|user|>{question}<|assistant|><think></think>"},
        RESPONSES: {"input": question},
    }
    return {"temperature": 0, "stream": stream} | prompts.get(
        path, {"messages": [{"role": "user", "content": question}]}
    )


def text_of(answer: str, stream: bool) -> str:
    """The content of a whole answer or a stream, of any API."""
    lines = [line.removeprefix("data: ") for line in answer.split("\n") if line.startswith("data: {")]
    texts = []
    for data in map(json.loads, lines if stream else [answer]):
        match data:
            case (
                {"choices": [{"message": {"content": text}} | {"delta": {"content": text}} | {"text": text}]}
                | {"content": [{"text": text}]}
                | {"output": [{"content": [{"text": text}]}]}
                | {"delta": {"text": text} | str(text)}
            ):
                texts.append(text)
    return "".join(texts)


class Soak:
    def __init__(self, session: aiohttp.ClientSession, server: psutil.Process) -> None:
        self.session, self.server = session, server
        self.counts: Counter[str] = Counter()
        self.wrong: list[str] = []
        self.health_ms: list[float] = []
        self.resident_mib: list[float] = []  # after each request

    async def fill_prompt_cache(self, prompts: int) -> None:
        """Until it is full its growth, which the memory plan allows for, would look like a leak."""
        rng = random.Random(0)
        for _ in range(prompts):
            body = {"prompt": rng.choices(range(2000), k=60), "max_tokens": 1}
            async with self.session.post(COMPLETIONS, json=body) as response:
                await response.read()

    async def client(self, seeds: Iterator[int]) -> None:
        for seed in seeds:
            rng = random.Random(seed)
            (kind,) = rng.choices((self.good, self.with_schema, self.disconnect, self.bad), (55, 5, 20, 20))
            await kind(rng)
            self.counts[kind.__name__] += 1
            self.resident_mib.append(self.server.memory_info().rss / 2**20)

    async def good(self, rng: random.Random) -> None:
        path, question, stream = rng.choice(PATHS), rng.choice(list(ANSWERS)), rng.random() < 0.5
        await self._expect(path, body_for(path, question, stream), [ANSWERS[question]])

    async def with_schema(self, rng: random.Random) -> None:
        numbers = [rng.randrange(1000) for _ in range(3)]
        form = {"type": "json_schema", "json_schema": {"schema": {"enum": numbers}}}
        body = body_for(CHAT, "Hello!", stream=False) | {"response_format": form, "temperature": 1.5}
        await self._expect(CHAT, body, list(map(str, numbers)))

    async def disconnect(self, rng: random.Random) -> None:
        """Leaves while the request is queued, in its prefill or in a reply that would fill the context."""
        path = rng.choice(PATHS)
        body = body_for(path, f"Repeat: {rng.random()} " * rng.randint(1, 2), rng.random() < 0.5) | {"ignore_eos": True}
        with suppress(TimeoutError):
            async with asyncio.timeout(rng.uniform(0, 3)), self.session.post(path, json=body) as response:
                await response.read()

    async def bad(self, rng: random.Random) -> None:
        async with self.session.post(rng.choice(PATHS), data=rng.choice(BAD_BODIES)) as response:
            if response.status != 400 or "error" not in await response.json():
                self.wrong.append(f"A bad body got {response.status}.")

    async def watch_health(self) -> None:
        while True:
            started = time.perf_counter()
            async with self.session.get("/health") as response:
                await response.read()
            self.health_ms.append(1000 * (time.perf_counter() - started))
            if response.status != 200:
                self.wrong.append(f"/health gave {response.status}.")
            await asyncio.sleep(0.05)

    async def jobs_left(self) -> int:
        """Cancelled jobs get a few seconds to go."""
        for _ in range(50):
            async with self.session.get("/stats") as response:
                if not (jobs := (await response.json())["jobs"]):
                    break
            await asyncio.sleep(0.1)
        return len(jobs)

    async def _expect(self, path: str, body: dict[str, Any], texts: list[str]) -> None:
        """Tries again after an injected fault, as an SDK would, and after nothing else."""
        for _ in range(ATTEMPTS):
            answer = b""
            async with self.session.post(path, json=body) as response:
                with suppress(aiohttp.ClientPayloadError):  # A late fault breaks a whole answer off.
                    async for chunk in response.content.iter_any():
                        answer += chunk
            if INJECTED.encode() not in answer:
                break
            self.counts["retried_after_a_read_error"] += 1
        if not answer.strip() or text_of(answer.decode(), body["stream"]) not in texts:
            self.wrong.append(f"{path} gave {response.status}: {answer[-300:]!r}")


async def soak(url: str, server: psutil.Process, requests: int, clients: int) -> dict[str, Any]:
    async with aiohttp.ClientSession(url) as session:
        run = Soak(session, server)
        await run.fill_prompt_cache(requests // 10)
        seeds, started = iter(range(requests)), time.perf_counter()
        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(run.watch_health())
            await asyncio.gather(*(run.client(seeds) for _ in range(clients)))
            watcher.cancel()
        seconds = time.perf_counter() - started
        if jobs := await run.jobs_left():
            run.wrong.append(f"{jobs} jobs outlived their clients.")

    missed = []
    quarters = [round(float(np.median(part)), 1) for part in np.array_split(run.resident_mib, 4)]
    if quarters[3] - quarters[2] > MAX_GROWTH_MIB:
        missed.append(f"Memory grew by more than {MAX_GROWTH_MIB} MiB.")
    health = {f"p{rank}": round(float(np.percentile(run.health_ms, rank)), 1) for rank in (50, 99, 100)}
    if health["p99"] > MAX_HEALTH_MS:
        missed.append(f"/health took more than {MAX_HEALTH_MS} ms at the 99th percentile.")
    figures = {"seconds": round(seconds), "resident_mib_by_quarter": quarters, "health_ms": health}
    return {**run.counts, **figures, "wrong": run.wrong, "missed": missed}


async def main(options: argparse.Namespace) -> int:
    command = (sys.executable, __file__, "--serve", f"--read-error-rate={options.read_error_rate}")
    server = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
    try:
        while not (line := (await server.stderr.readline()).decode()).startswith("Serving"):
            if not line:
                return 1
            print(line, end="", file=sys.stderr)
        report = await soak(line.split()[-1], psutil.Process(server.pid), options.requests, options.clients)
    finally:
        with suppress(ProcessLookupError):
            server.terminate()
        print((await server.communicate())[1].decode(), end="", file=sys.stderr)
    print(json.dumps(report, indent=2))
    return 1 if report["wrong"] or report["missed"] or server.returncode else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--read-error-rate", type=float, default=0.002, help="the share of reads that fail")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.requests < 4 or options.clients < 1:
        parser.error("Give at least 4 requests and 1 client.")
    sys.exit(serve(options.read_error_rate) if options.serve else asyncio.run(main(options)))
