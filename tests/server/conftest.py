import pytest

from mlxglm.chat import ChatTokenizer
from mlxglm.engine.engine import Engine
from mlxglm.hub.locate import DEMO_FOLDER
from mlxglm.settings import Settings
from tests.server.harness import running_server
from tests.server.scripted import ScriptedEngine


@pytest.fixture(scope="session")
def tokenizer():
    return ChatTokenizer(DEMO_FOLDER)


@pytest.fixture(scope="module")
def demo(tokenizer):
    """A client of the real engine, which runs the tiny test model with MTP on."""
    settings = Settings(context_length=2048, batch=10, mtp="on", prompt_cache="memory")
    engine = Engine(DEMO_FOLDER, settings, tokenizer)
    with running_server(engine, tokenizer, max_tokens=200, sampling={"temperature": 0}) as client:
        yield client


@pytest.fixture(scope="module")
def scripted_server(tokenizer):
    engine = ScriptedEngine(tokenizer)
    with running_server(engine, tokenizer) as client:
        yield engine, client


@pytest.fixture
def engine(scripted_server):
    scripted_server[0].reset()
    return scripted_server[0]


@pytest.fixture
def client(scripted_server, engine):
    """A client of the scripted `engine`."""
    return scripted_server[1]
