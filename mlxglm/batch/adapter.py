"""From a line to the engine's requests, and from their logs to a response's body, through the server's adapters."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlxglm.api.adapter import Adapter
from mlxglm.api.body import parse_body
from mlxglm.api.paths import APIS
from mlxglm.api.prepare import build_requests
from mlxglm.api.request import Json, RequestDefaults
from mlxglm.api.usage import usage_of
from mlxglm.batch.errors import BatchError, CrashError
from mlxglm.batch.input import Line
from mlxglm.chat.tokenizer import ChatTokenizer
from mlxglm.engine.faults import is_transient
from mlxglm.engine.follower import Follower
from mlxglm.engine.reply import Delta
from mlxglm.engine.request import Request, Sampling
from mlxglm.engine.sequence import Sequence
from mlxglm.errors import MlxglmError, RequestError


@contextmanager
def _blaming_the_request() -> Iterator[None]:
    """For work that depends on the request alone, so that a crash in it would come again in every run."""
    try:
        yield
    except MlxglmError:
        raise
    except Exception as error:
        if is_transient(error):
            raise BatchError(f"Cannot go on: {error!r}. Put that right and run the command again.") from None
        raise CrashError(repr(error)) from None


@dataclass(frozen=True)
class BatchAdapter:
    tokenizer: ChatTokenizer
    options: RequestDefaults
    context_note: str = ""

    @_blaming_the_request()
    def requests(self, line: Line, defaults: Sampling, context: int) -> list[Request]:
        """A request for each choice. Raises RequestError for whatever the server would refuse."""
        asked = self._adapter(line).request
        return build_requests(asked, self.tokenizer, self.options, defaults, context, self.context_note)

    @_blaming_the_request()
    def answer(self, line: Line, sequences: list[Sequence]) -> Json:
        """The whole response, given the sequences of its choices, which have all ended well."""
        adapter = self._adapter(line)
        for index, sequence in enumerate(sequences):
            for update in Follower(sequence, index).read():
                if isinstance(update, Delta):
                    deque(adapter.add(update), maxlen=0)
        return adapter.whole(usage_of(sequences))

    def _adapter(self, line: Line) -> Adapter:
        if not isinstance(line.method, str) or line.method.upper() != "POST":
            raise RequestError('method must be "POST".', "method", "invalid_method")
        if line.body is None:
            raise RequestError("The line has no body, params, messages or prompt. Add one.", "body")
        if not isinstance(line.url, str) or line.url not in APIS:
            raise RequestError(f"url must be one of {', '.join(APIS)}.", "url", "invalid_url")
        return APIS[line.url](parse_body(json.dumps(line.body).encode()), self.options.model_name)
