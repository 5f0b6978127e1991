"""A server on a background thread, and a plain client for it."""

import asyncio
import http.client
import json
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import anthropic
import openai

from mlxglm.server.options import ServerOptions
from mlxglm.server.run import listen, serving

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
HELLO = [{"role": "user", "content": "Hello!"}]
BODIES = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "Hello!"},
    MESSAGES: {"messages": HELLO},
    RESPONSES: {"input": "Hello!"},
}
ADD = {
    "name": "add",
    "description": "Add two numbers.",
    "parameters": {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
}
ADD_FOR = {
    CHAT: {"type": "function", "function": ADD},
    MESSAGES: {"name": "add", "description": ADD["description"], "input_schema": ADD["parameters"]},
    RESPONSES: {"type": "function", **ADD},
}
PATIENCE_SECONDS = 60


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("The condition never held.")
        time.sleep(0.01)
    return value


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        data = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


class Client:
    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="any", max_retries=0, timeout=PATIENCE_SECONDS)

    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="any", max_retries=0, timeout=PATIENCE_SECONDS)

    @contextmanager
    def open(self, method, path, body=None, headers=None):
        """The connection, once the request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            yield connection
        finally:
            connection.close()

    def send(self, method, path, body=None, headers=None):
        with self.open(method, path, body, headers) as connection:
            return answer_of(connection)

    def get(self, path, headers=None):
        return self.send("GET", path, headers=headers)

    def ask(self, path, **fields):
        return self.send("POST", path, {**BODIES[path], **fields})


def answer_of(connection):
    response = connection.getresponse()
    return Answer(response.status, response.headers, response.read().decode())


@contextmanager
def running_server(engine, tokenizer, **options):
    options = ServerOptions(**{"model_name": "demo", "port": 0, **options})
    started, stop = threading.Event(), threading.Event()

    async def serve(listener):
        async with serving(engine, options, listener):
            started.set()
            await asyncio.to_thread(stop.wait)

    with listen(options) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(serve(listener)))
        thread.start()
        try:
            while not started.wait(0.1):
                assert thread.is_alive(), "The server failed to start."
            yield Client(listener.getsockname()[1])
        finally:
            stop.set()
            thread.join()
