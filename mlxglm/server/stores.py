"""What a server keeps: one database, the responses and conversations in it, and the service that records them."""

from contextlib import ExitStack
from dataclasses import replace

from mlxglm.engine.engine import Engine
from mlxglm.engine.records import dump_record
from mlxglm.replies.chats import Chats
from mlxglm.replies.opening import open_conversations
from mlxglm.replies.prompts import Prompter, ServedModel
from mlxglm.replies.service import ReplyService
from mlxglm.server.options import ServerOptions
from mlxglm.server.responses.format1 import import_responses
from mlxglm.server.responses.store import ResponseStore
from mlxglm.system.folders import cache_folder


class Stores:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self._cache_dir = engine.plan.settings.cache_dir
        self._opened = ExitStack()
        conversations = self._opened.enter_context(
            open_conversations(options.data_folder, self._cache_dir, engine.forget)
        )
        self._generations = conversations.generations
        self.service, self.responses = ReplyService(engine, self._generations), ResponseStore(self._generations)
        model = replace(
            ServedModel.of(engine, options.model_name),
            sampling=engine.sampling.overridden(options.sampling),
            thinking_budget=options.thinking_budget,
            max_tokens=options.max_tokens,
            keep_reasoning=options.keep_reasoning,
        )
        self.chats = Chats(conversations, Prompter(model, engine.tokenizer), self.service)

    def start(self) -> None:
        if self._generations.database.path:
            import_responses(self.responses, cache_folder(self._cache_dir))
        self._generations.process.announce(dump_record(self.chats.prompter.model))
        self.service.start()

    def close(self) -> None:
        self._opened.close()
