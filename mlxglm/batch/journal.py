"""The journal beside the output: a database of the replies that have begun and are not yet in the output."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mlxglm.batch.errors import BatchError
from mlxglm.batch.ids import ResultId
from mlxglm.engine.outputs import Token
from mlxglm.engine.records import load_record
from mlxglm.engine.request import Request
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import reporting
from mlxglm.replies.database import Database
from mlxglm.replies.generations import Generation, Step
from mlxglm.replies.recorder import Recorder
from mlxglm.replies.store import GenerationStore
from mlxglm.system.files import staged

_FLAGS = "batch flags"


@dataclass
class JournalReply:
    """A line's reply. Each choice is a generation, whose fingerprint is the id of the result."""

    id: ResultId
    choices: list[Generation] = field(default_factory=list)
    recorders: list[Recorder] = field(default_factory=list)  # while it runs

    @property
    def has_begun(self) -> bool:
        return any(each.steps for each in self.choices) and all(each.request for each in self.choices)

    def resumed(self) -> list[Request]:
        return [each.resumed() for each in self.choices]


class Journal:
    """Use it while holding the output's lock. It changes no file before `start`, except to convert format 1."""

    def __init__(self, output: Path, flags: str) -> None:
        """`flags` describes this run's flags that shape an answer."""
        self.path, self._flags = (real := output.resolve()).with_name(real.name + ".journal"), flags
        with reporting(BatchError, f"Cannot convert {self.path}"):
            _convert_format_1(self.path)
        self._store = GenerationStore(Database(self.path, is_shared=False))
        self._known: dict[str, JournalReply] = {}  # by the digest of the input's line
        self._answered: list[Generation] = []  # to be deleted
        with self._store.database.reading():
            self.earlier_flags = self._store.database.note(_FLAGS)  # of the run that left the file
            for generation in filter(None, map(self._store.load, self._store.ids())):
                result_id = ResultId.parse(str(generation.fingerprint))
                self._known.setdefault(result_id.request, JournalReply(result_id)).choices.append(generation)

    @property
    def replies(self) -> dict[str, JournalReply]:
        """Those that have tokens to lose."""
        return {digest: reply for digest, reply in self._known.items() if reply.has_begun}

    def begun(self, digest: str) -> JournalReply | None:
        return reply if (reply := self._known.get(digest)) and reply.has_begun else None

    def deaths(self, digest: str) -> int:
        """How often the process has died while the line's reply got no further. Ask only while it is not running."""
        return min(each.attempts for each in reply.choices) if (reply := self._known.get(digest)) else 0

    def start(self) -> None:
        with self._writing():
            self._store.database.set_note(_FLAGS, self._flags)

    def begin(self, replies: list[tuple[ResultId, list[Request]]]) -> list[Request]:
        """Counts an attempt at each, and returns all that the engine is to be given, with their seeds."""
        with self._writing():
            for result_id, requests in replies:
                earlier = self._known.get(digest := result_id.request, JournalReply(result_id))
                choices = earlier.choices if earlier.has_begun else _new_choices(result_id, requests, earlier.choices)
                attempts = self.deaths(digest) + 1
                choices = [
                    replace(each, fingerprint=str(result_id), attempts=attempts, ending=None) for each in choices
                ]
                self._known[digest] = JournalReply(result_id, choices)
                for generation in earlier.choices:
                    self._store.delete(generation.id)
                for generation in choices:
                    self._store.put(generation, runs_here=True)
        return [request for result_id, _ in replies for request in self._known[result_id.request].resumed()]

    def follow(self, digest: str, sequences: list[Sequence]) -> None:
        reply = self._known[digest]
        pairs = zip(reply.choices, sequences, strict=True)
        reply.recorders = [Recorder(generation, sequence, self._store) for generation, sequence in pairs]

    def flush(self) -> None:
        """Returns when every token so far is on the disk."""
        with self._writing():
            for reply in self._known.values():
                self._flush(reply)

    def let_go(self, digest: str, *, is_death: bool) -> None:
        """Stops following a reply that has no result yet. `is_death` says that it may have stopped the engine."""
        reply = self._known[digest]
        with self._writing():
            self._flush(reply)
            for generation in reply.choices:
                self._store.release(generation.id, is_death=is_death)
        reply.choices = [replace(each, attempts=each.attempts - (not is_death)) for each in reply.choices]
        reply.recorders = []

    def forget(self, digest: str) -> None:
        """The line is answered. Its reply leaves the file at the next write."""
        if reply := self._known.pop(digest, None):
            self._answered += reply.choices

    def remove(self) -> None:
        self.close()
        self._known, self._answered = {}, []
        with reporting(BatchError, f"Cannot delete {self.path}"):
            self.path.unlink(missing_ok=True)

    def close(self) -> None:
        self._store.close()

    def _flush(self, reply: JournalReply) -> None:
        for choice, recorder in enumerate(reply.recorders):
            recorder.flush()
            if recorder.is_deleted:  # The file was, under the run.
                recorder.is_deleted = False
                self._store.put(recorder.generation, runs_here=True)
            reply.choices[choice] = recorder.generation

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._store.database.writing():
            while self._answered:
                self._store.delete(self._answered.pop().id)
            yield


def _new_choices(result_id: ResultId, requests: list[Request], earlier: list[Generation]) -> list[Generation]:
    """They start from the furthest that an `earlier` attempt came in its prefill."""
    furthest = max((each.progress for each in earlier if each.progress), key=lambda each: each.fraction, default=None)
    return [
        Generation(f"{result_id.request}/{i}", str(result_id), len(each.prompt), each.seeded(), progress=furthest)
        for i, each in enumerate(requests)
    ]


def _convert_format_1(path: Path) -> None:
    """Format 1 had a JSON object on each line: a header, and then each reply's requests, tokens and end."""
    try:
        with path.open("rb") as file:
            if not (first := file.readline(1 << 16)) or first.startswith(b"SQLite format 3\0"):
                return
            flags, replies = _flags_of(first, path), _read_replies(file)
    except FileNotFoundError:
        return
    (temporary := path.with_name(f".{path.name}.tmp")).unlink(missing_ok=True)
    store = GenerationStore(Database(temporary, is_shared=False))
    with staged(path, temporary), closing(store), store.database.writing():
        store.database.set_note(_FLAGS, flags)
        for generation in (each for choices in replies.values() for each in choices):
            store.put(generation, runs_here=False)


def _flags_of(header: bytes, path: Path) -> str:
    with suppress(ValueError, RecursionError):
        match json.loads(header):
            case {"mlxglm_batch_journal": 1, "flags": str(flags)}:
                return flags
    raise BatchError(
        f"{path} is in the way: it is not a journal of `mlxglm batch`. Move it, or name another file for the results."
    )


def _read_replies(lines: Iterable[bytes]) -> dict[str, list[Generation]]:
    """Up to the first line that is not a whole record."""
    replies: dict[str, list[Generation]] = {}
    with suppress(ValueError, LookupError, RecursionError):
        for line in lines:
            match json.loads(line):
                case {"id": str(key), "requests": [_, *_] as records}:
                    requests = [load_record(Request, json.dumps(record)) for record in records]
                    replies[key] = _new_choices(ResultId.parse(key), requests, [])
                case {"id": str(key), "choice": int(choice), "tokens": list(records)}:
                    steps = [Step(load_record(Token, json.dumps(record))) for record in records]
                    replies[key][choice] = replace(replies[key][choice], steps=(*replies[key][choice].steps, *steps))
                case {"id": str(key), "ended": True}:
                    replies.pop(key, None)
                case _:
                    break
    return replies
