"""The text of PDFs, for `/file`, the page and `generate --file`."""

import io
import zlib

import pypdf
import pytest

from mlxglm.cli.prompt_files import read_file
from mlxglm.errors import RequestError
from mlxglm.replies import attachments
from mlxglm.replies.attachments import read_attachment
from mlxglm.replies.pdf_child import read_pdf
from tests.paths import FIXTURES

PDF = FIXTURES / "chromium.pdf"


def rewritten(change):
    writer, file = pypdf.PdfWriter(PDF), io.BytesIO()
    change(writer)
    writer.write(file)
    return file.getvalue()


def with_content(content):
    stream = pypdf.generic.EncodedStreamObject()
    stream[pypdf.generic.NameObject("/Filter")] = pypdf.generic.NameObject("/FlateDecode")
    stream._data = zlib.compress(content, 1)
    return rewritten(lambda writer: writer.pages[0].replace_contents(stream))


def test_a_browsers_pdf_gives_its_text():
    assert read_file(PDF) == "The office café\nПривет: 1,234.5\n\n[Page 2 has no text that can be read.]\n\nThe end."


def test_a_pdf_that_is_locked_only_against_editing_gives_its_text():
    locked = rewritten(lambda writer: writer.encrypt("", "owner", algorithm="AES-256"))
    assert read_attachment("a.pdf", locked).text == read_file(PDF)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: rewritten(lambda writer: [writer.remove_page(i) for i in (2, 0)]), "has no text.*scan"),
        (lambda: rewritten(lambda writer: writer.encrypt("secret", algorithm="RC4-128")), "needs a password"),
        (lambda: rewritten(lambda writer: writer.encrypt("secret", algorithm="AES-256")), "needs a password"),
        (lambda: PDF.read_bytes()[:2000], "is damaged"),
        (lambda: b"<html>Not found</html>", "is not a PDF"),
        (lambda: b"", "is empty"),
    ],
)
def test_a_pdf_without_text_says_why(monkeypatch, make, words):
    def in_this_process(child, argument, *limits):
        return attachments.json.dumps(read_pdf(argument[1:-1]))

    monkeypatch.setattr(attachments.Child, "call", in_this_process)
    with pytest.raises(RequestError, match=f"^A.PDF .*{words}"):
        read_attachment("A.PDF", make())


@pytest.mark.parametrize(
    ("limit", "value", "words"), [("PDF_SECONDS", 0.1, "0.1 s"), ("PDF_BYTES", 64 << 20, "64.0 MiB")]
)
def test_a_hostile_pdf_is_bounded(monkeypatch, limit, value, words):
    monkeypatch.setattr(attachments, limit, value)
    with pytest.raises(RequestError, match=f"Reading a takes more than {words}"):
        read_attachment("a", with_content(b"q Q " * 15_000_000))
