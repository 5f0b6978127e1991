"""Batch files, and the command run on them in this process."""

import json
import logging
from contextlib import closing

import typer.main

from mlxglm.cli import app
from mlxglm.engine.sequence import Sequence
from mlxglm.replies.database import Database
from mlxglm.replies.store import GenerationStore
from tests.engines import tokenizer

COMMAND = typer.main.get_command(app)
CHAT = "/v1/chat/completions"


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def short(custom_id, **body):
    return request(custom_id, **{"prompt": "Once upon", "max_tokens": 2, "temperature": 0} | body)


def sampled(custom_id, tokens, **body):
    """Without a seed, so that no run can repeat it by chance."""
    return request(custom_id, prompt="Once upon a", max_tokens=tokens, temperature=2, ignore_eos=True, **body)


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def begin(journal, result_id, request):
    """A sequence that the journal follows."""
    (seeded,) = journal.begin([(result_id, [request])])
    sequence = Sequence(1, seeded, 1000, tokenizer())
    journal.follow(result_id.request, [sequence])
    return sequence


def stored(journal_path):
    with closing(GenerationStore(Database(journal_path, is_shared=False))) as store:
        return list(map(store.load, store.ids()))


class Files:
    def __init__(self, folder, caplog):
        self.input, self.output, self.journal = (
            folder / name for name in ("in.jsonl", "out.jsonl", "out.jsonl.journal")
        )
        self.folder, self._caplog = folder, caplog

    def write(self, *requests):
        self.input.write_text("".join(json.dumps(each) + "\n" for each in requests))

    def arguments(self, *flags, model="demo", output=None):
        paths = [model, self.input, output or self.output]
        return list(map(str, ["batch", *paths, "--batch", 2, "--ctx", 128, "--mtp", "off", "--no-disk-cache", *flags]))

    def run(self, *flags, **names):
        """Returns what it logged."""
        self._caplog.clear()
        with self._caplog.at_level(logging.INFO, "mlxglm"):
            assert not COMMAND.main(self.arguments(*flags, **names), standalone_mode=False)
        return self._caplog.text

    def responses(self):
        """By `custom_id`, each of which must be there just once."""
        lines = read_lines(self.output)
        responses = {line["custom_id"]: line["response"] for line in lines}
        assert len(responses) == len({line["id"] for line in lines}) == len(lines)
        return responses

    def statuses(self):
        return {name: response["status_code"] for name, response in self.responses().items()}

    def texts(self):
        bodies = {name: response["body"] for name, response in self.responses().items()}
        return {name: [choice["text"] for choice in body["choices"]] for name, body in bodies.items()}

    def contents(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}
