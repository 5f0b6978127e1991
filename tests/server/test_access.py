"""A server that others can reach has a key."""

import re

import pytest
import typer.main

from mlxglm.agents.probe import probe
from mlxglm.cli import app
from mlxglm.errors import PeerError, SettingsError
from mlxglm.server import run
from mlxglm.server.options import ServerOptions
from tests.server.harness import running_server
from tests.server.scripted import ScriptedEngine


@pytest.fixture
def start(tokenizer, tmp_path, monkeypatch, capsys):
    """Starts a server that stops at once. Gives its options, and the key that it printed."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    used, serving = [], run.serving
    monkeypatch.setattr(run, "serving", lambda *arguments: used.append(arguments[1]) or serving(*arguments))

    def start(**options):
        engine = ScriptedEngine(tokenizer)
        engine.failure = PeerError("Stop at once.")
        with pytest.raises(PeerError):
            run.serve(lambda: engine, ServerOptions("demo", port=0, **options))
        assert engine.closed
        printed = re.search(r"^API key: (\w+)$", capsys.readouterr().err, re.MULTILINE)
        return used[-1].api_key, printed and printed[1]

    return start


def test_a_key_is_made_kept_and_printed_when_others_are_let_in(start, tmp_path, monkeypatch):
    assert start() == start(allowed_origins=("https://app.example",)) == (None, None)
    assert not list(tmp_path.rglob("api-key"))
    key, printed = start(allowed_origins=("*",))
    (path,) = tmp_path.rglob("api-key")
    assert (len(key), printed, path.read_text().strip(), path.stat().st_mode & 0o777) == (48, key, key, 0o600)

    monkeypatch.setattr(run, "is_loopback", lambda host: False)
    path.write_text(f"\ufeff{key}\r\n")
    path.chmod(0o644)
    assert (start(), path.stat().st_mode & 0o777) == ((key, key), 0o600)
    assert start(api_key="sesame") == ("sesame", None)
    path.write_text("\n")
    with pytest.raises(SettingsError, match="api-key is empty"):
        start()


def test_launch_finds_the_kept_key(start, tokenizer):
    key, _ = start(allowed_origins=("*",))
    engine = ScriptedEngine(tokenizer)
    engine.first_token_forecast = {}
    with running_server(engine, tokenizer, api_key=key) as client:
        assert client.get("/stats").status == 401
        assert probe(client.port, None).api_key == key


@pytest.mark.parametrize("command", [["serve", "absent"], ["launch", "claude", "--print", "--model", "absent"]])
@pytest.mark.parametrize(("key", "cause"), [("", "empty"), ("  ", "empty"), ("clé", "browser"), ("a\nb", "browser")])
def test_an_unusable_key_is_refused(monkeypatch, command, key, cause):
    main = typer.main.get_command(app).main
    monkeypatch.setattr("mlxglm.agents.server.probe", lambda port, key: None)
    with pytest.raises(SettingsError, match=cause):
        main([*command, "--api-key", key], standalone_mode=False)
    monkeypatch.setenv("MLXGLM_API_KEY", key)
    with pytest.raises(SettingsError, match=f"{cause}.*MLXGLM_API_KEY|MLXGLM_API_KEY.*{cause}"):
        main(command, standalone_mode=False)


def test_a_reverse_proxy_needs_a_key(tokenizer):
    with running_server(ScriptedEngine(tokenizer), tokenizer, allowed_origins=("https://app.example",)) as client:
        assert client.get("/v1/models", {"Origin": "https://app.example"}).status == 200
        answer = client.get("/v1/models", {"Host": "app.example"})
    assert (answer.status, "--api-key" in answer.text) == (403, True)
