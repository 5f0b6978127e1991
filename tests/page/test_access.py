"""Who sees which conversations, and how the owner's link is kept and printed."""

import re
import socket
import sys
from types import SimpleNamespace

import pytest
import segno

from mlxglm.errors import PeerError
from mlxglm.server import owner, run
from mlxglm.server.options import ServerOptions
from tests.page.calling import Browser
from tests.server.harness import RESPONSES, running_server
from tests.server.scripted import ScriptedEngine
from tests.server.stored import bytes_under

SECRET, KEY, SITE = "5ec2e7" * 6, {"Authorization": "Bearer sesame"}, "https://app.example"


@pytest.fixture
def start(tokenizer, tmp_path):
    def start(**options):
        options = {"api_key": "sesame", "owner_secret": SECRET, "allowed_origins": (SITE,), **options}
        return running_server(ScriptedEngine(tokenizer), tokenizer, data_folder=tmp_path, **options)

    return start


def test_neither_a_browser_without_the_link_nor_the_api_key_reads_the_owners_conversations(start):
    with start() as client:
        me = Browser(client, **{"X-Owner": SECRET})
        key = me.begin("The ibex.")
        before = me.ended(key), me.document(key)
        turn = before[0]["id"]
        assert "ibex" in me.sees(key)
        for headers in ({}, {"X-Owner": "sesame"}, {"X-Owner": SECRET[:-1]}, {"X-Browser": me.headers["X-Browser"]}):
            other = Browser(client, **KEY, **headers)
            assert "ibex" not in other.sees(key)
            assert other.post("estimate", {"conversation": key, "parent": turn}).status == 404
            assert other.post("sign-in", "").status == 401
            for action in ("ask", "continue", "stop", "change", "remove", "delete-turn"):
                assert other.command(key, action, target=turn, document={}).status == 404
            other.command(key, "delete")
        for token in ({}, {"X-Browser": ""}):
            assert "latest" not in client.get(f"/page/state?open={key}", KEY | token).json
            assert client.send("POST", "/page/list", {}, KEY | token).status == 403
        assert [client.get(f"{RESPONSES}/{each}", KEY).status for each in (key, turn)] == [404, 404]
        assert client.get("/v1/models", me.headers).status == 401  # The link is no API key.
        assert (me.ended(key), me.document(key)) == before


def test_a_guest_cannot_reach_an_answer_or_a_file_through_a_document_of_its_own(start):
    with start() as client:
        me, guest = Browser(client, **{"X-Owner": SECRET}), Browser(client, **KEY)
        turn = me.ended(me.begin())["id"]
        document = {"model": "/a", "chat_template": "/b", "turns": [{"state": "running", "generation": turn}]}
        guest.command("mine", "change", document=document)
        kept = guest.document("mine")
        assert (kept["model"], kept["chat_template"], kept["turns"][0]["generation"]) == (None, None, None)
        assert [guest.command(name, "change", document={}).status for name in ("chats", "responses")] == [404] * 2


def test_what_a_browser_began_joins_the_owners_list_and_new_keys_orphan_nothing(start, tmp_path):
    with start() as client:
        phone, guest = Browser(client, **KEY), Browser(client, **KEY)
        phone.ended(phone.begin("On the phone."))
        guest.ended(guest.begin("A guest's."))
        assert (phone.titles(), guest.titles()) == (["On the phone."], ["A guest's."])
        signed_in = Browser(client, **{"X-Browser": phone.headers["X-Browser"], "X-Owner": SECRET})
        assert signed_in.post("sign-in", "").status == 200
        assert (signed_in.titles(), phone.titles()) == (["A guest's.", "On the phone."], [])
        assert guest.headers["X-Browser"].encode() not in bytes_under(tmp_path)
    with start(api_key="other", owner_secret="new") as client:
        assert Browser(client, **{"X-Owner": "new"}).titles() == ["A guest's.", "On the phone."]
        assert Browser(client, **{"X-Owner": SECRET}).post("list", {}).status == 401
        assert Browser(client, **guest.headers | {"X-Api-Key": "other"}).titles() == ["A guest's."]


@pytest.mark.parametrize("allowed", [SITE, "*"])
def test_no_other_origin_reads_the_pages_routes_but_a_proxy_passes_them_on(start, allowed):
    with start(allowed_origins=(allowed,)) as client:
        headers = {"Origin": SITE, "X-Owner": SECRET}
        asking = client.send("OPTIONS", "/page/state", headers={"Origin": SITE})
        crossing = client.get("/page/state", headers | {"Sec-Fetch-Site": "same-site"})
        proxied = client.send("POST", "/page/list", {}, headers | {"Sec-Fetch-Site": "same-origin"})
    assert (asking.status, crossing.status, proxied.status) == (403, 403, 200)
    assert not any("Access-Control-Allow-Origin" in each.headers for each in (asking, crossing, proxied))


def test_the_secret_is_kept_in_a_private_file(tmp_path, caplog):
    assert owner.kept_secret(tmp_path / "data", SECRET) == SECRET
    (path,) = (tmp_path / "data").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text(f"\ufeff{SECRET}\r\n")
    path.chmod(0o644)
    assert (owner.kept_secret(path.parent, "a" * 32), path.stat().st_mode & 0o777) == (SECRET, 0o600)
    path.write_text("\n")
    assert owner.kept_secret(path.parent, "a" * 32) == path.read_text().strip() == "a" * 32
    assert owner.kept_secret(path, SECRET) == SECRET
    assert "only until this server stops" in caplog.text


def test_serve_prints_the_same_link_at_each_start_unless_it_keeps_nothing(tokenizer, tmp_path, capsys, monkeypatch):
    def printed_secret(data_folder):
        (engine := ScriptedEngine(tokenizer)).failure = PeerError("Stop at once.")
        with pytest.raises(PeerError):
            run.serve(lambda: engine, ServerOptions("demo", port=0, data_folder=data_folder))
        return re.search(r"Serving demo at (\S+)\nOwner's link.* \1/#owner=(\w{32})\n$", capsys.readouterr().err)[2]

    monkeypatch.setattr("mlxglm.server.run.on_first_signal", lambda *arguments: None)
    assert printed_secret(None) != printed_secret(None)
    assert printed_secret(tmp_path) == printed_secret(tmp_path) == (tmp_path / "owner-secret").read_text().strip()


@pytest.mark.parametrize(
    ("host", "shown"),
    [("127.0.0.1", "127.0.0.1"), ("0.0.0.0", "192.168.1.7"), ("::", "[fd00::7]"), ("10.0.0.2", "10.0.0.2")],
)
def test_the_link_has_an_address_that_a_phone_can_reach_and_its_code(monkeypatch, capsys, host, shown):
    def entries(*texts):
        return [SimpleNamespace(address=t, family=socket.AF_INET6 if ":" in t else socket.AF_INET) for t in texts]

    interfaces = {
        "lo0": entries("127.0.0.1", "::1"),
        "bridge100": entries("192.168.64.1"),
        "en0": entries("169.254.0.3", "fe80::1%en0"),
        "en1": entries("192.168.9.9"),
        "en2": entries("192.168.1.7", "fd00::7"),
    }
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr("psutil.net_if_stats", lambda: {n: SimpleNamespace(isup=n != "en1") for n in interfaces})
    owner.print_link(host, 8080, SECRET)
    line, code = capsys.readouterr().err.split("\n", 1)
    link = f"http://{shown}:8080/#owner={SECRET}"
    assert line.endswith(link)
    segno.make_qr(link).terminal(sys.stderr, compact=True)
    assert code == capsys.readouterr().err * (host != "127.0.0.1")


@pytest.mark.parametrize("is_ours", [True, False])
def test_the_link_lands_in_no_log_that_others_can_read(tmp_path, monkeypatch, is_ours):
    def refuse(*arguments):
        raise PermissionError

    with (path := tmp_path / "log").open("w") as log:
        path.chmod(0o644)
        monkeypatch.setattr("sys.stderr", log)
        if not is_ours:
            monkeypatch.setattr("os.fchmod", refuse)
        owner.print_link("127.0.0.1", 8080, SECRET)
    assert path.stat().st_mode & 0o777 == (0o600 if is_ours else 0o644)
    assert re.search(SECRET if is_ours else "^Others can read this log.*left out.$", path.read_text())
