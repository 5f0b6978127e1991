"""The Hugging Face Hub: a repository's files, and any range of their bytes.

huggingface_hub supplies the endpoint, token, offline mode, redirects and rate limits. Its own `hf_hub_download` is
not used: over HTTP and over Xet alike it deletes a partial file when it stops, and a file can have 211 GB.
"""

import logging
import re
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from huggingface_hub import HfApi, constants, errors, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, httpx  # type: ignore[attr-defined]

from mlxglm.errors import DownloadError
from mlxglm.formats.gguf.builds import is_gguf, is_weights, match_builds, name_builds, part_paths
from mlxglm.hub.locate import BUILD_DEPTH
from mlxglm.hub.manifest import DIGEST, FILE_NAME, File
from mlxglm.sizes import format_size
from mlxglm.system.transfer import Transfer

log = logging.getLogger(__name__)

LISTING_SECONDS = 30
# Between attempts that bring no byte. About ten minutes in all, to outlast a router's restart.
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, *[60] * 9)
LARGEST_PLAIN_FILE = 50 * 10**9  # that the Hub serves to one request
RANGE_BYTES = 64 << 20  # of a larger file; smaller ranges would meet the Hub's limit on requests
RANGE_CONNECTIONS = 6
_FOLDER_NAME = re.compile(r"\w[\w.+-]*")
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_HUB_ERRORS = (httpx.HTTPError, httpx.InvalidURL, errors.OfflineModeIsEnabled)


@dataclass(frozen=True)
class Repo:
    """One checkpoint's files on the Hub: those at the top of a repository, or the parts of one of its builds."""

    id: str
    revision: str  # a commit, so that the files cannot change during a download
    files: dict[str, File]
    ggufs: dict[PurePosixPath, File] = field(default_factory=dict)  # of every build
    build: str | None = None
    folder: PurePosixPath = field(default_factory=PurePosixPath)  # that holds `files`

    @property
    def hub_id(self) -> str:
        return f"{self.id}:{self.build}" if self.build else self.id

    def choose_build(self, wanted: str | None) -> "Repo":
        """Without a build, the repository itself if it has safetensors files or no GGUF."""
        if wanted is None and (not self.ggufs or any(name.endswith(".safetensors") for name in self.files)):
            return self
        if not self.ggufs:
            raise DownloadError(f"{self.id} holds no GGUF builds. Leave out :{wanted}.")
        builds = name_builds(self.ggufs)
        matches = match_builds(builds, wanted) if wanted else []
        if len(matches) != 1:
            lead = f"{len(matches) or 'no'} builds that match {wanted}" if wanted else "GGUF builds"
            sizes = {n: sum(self.ggufs[p].nbytes for p in part_paths(builds[n]) if p in self.ggufs) for n in builds}
            rows = "".join(
                f"\n  {self.id}:{n}  {format_size(sizes[n], decimal=True)}"
                for n in sorted(matches or builds, key=sizes.__getitem__)
            )
            raise DownloadError(f"{self.id} holds {lead}. Name one; smaller is faster and worse:{rows}")
        parts = part_paths(builds[matches[0]])
        if missing := [part for part in parts if part not in self.ggufs]:
            raise DownloadError(f"{self.id} lacks {missing[0]}, so its upload may be unfinished. Choose another build.")
        files = {part.name: self.ggufs[part] for part in parts}
        return Repo(self.id, self.revision, files, build=matches[0], folder=parts[0].parent)

    def stream_to_end(self, name: str, offset: int, transfer: Transfer) -> Iterator[bytes]:
        """A file that is too large for one request comes in ranges, several at a time, and in order."""
        size = self.files[name].nbytes
        if size <= LARGEST_PLAIN_FILE:
            yield from self.stream(name, offset, size - offset, transfer)
            return
        with ThreadPoolExecutor(RANGE_CONNECTIONS) as pool:
            ahead: deque[Future[list[bytes]]] = deque()
            for start in range(offset, size, RANGE_BYTES):
                ahead.append(pool.submit(list, self.stream(name, start, min(RANGE_BYTES, size - start), transfer)))
                if len(ahead) == RANGE_CONNECTIONS:
                    yield from ahead.popleft().result()
            while ahead:
                yield from ahead.popleft().result()

    def read(self, name: str, offset: int, nbytes: int, transfer: Transfer) -> bytes:
        return b"".join(self.stream(name, offset, nbytes, transfer))

    def stream(self, name: str, offset: int, nbytes: int, transfer: Transfer) -> Iterator[bytes]:
        """Exactly those bytes, over as many connections as it takes."""
        stop, waits = offset + nbytes, iter(RETRY_SECONDS)
        while offset < stop:
            try:
                for chunk in self._request(name, offset, stop, transfer):
                    yield chunk
                    transfer.advance(len(chunk))
                    offset, waits = offset + len(chunk), iter(RETRY_SECONDS)
            except _HUB_ERRORS as error:
                if not _may_pass(error) or (seconds := next(waits, None)) is None:
                    raise _explain(error, f"{self.id}/{name}") from None
                log.warning("%s: %s. Resuming in %g s.", name, _reason(error), seconds)
                transfer.pause(seconds)

    def _request(self, name: str, offset: int, stop: int, transfer: Transfer) -> Iterator[bytes]:
        # Each attempt starts at the Hub, because the signed address that it redirects to expires.
        headers = build_hf_headers(library_name="mlxglm") | {"Accept-Encoding": "identity"}
        if stop - offset < self.files[name].nbytes:
            headers["Range"] = f"bytes={offset}-{stop - 1}"
        with http_stream_backoff(
            "GET",
            hf_hub_url(self.id, (self.folder / name).as_posix(), revision=self.revision),
            headers=headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_exceptions=(),  # The client's own retry closes the session that the other threads are using.
            retry_on_status_codes=429,
        ) as response:
            hf_raise_for_status(response)
            at = offset if response.headers.get("Content-Range", "").startswith(f"bytes {offset}-") else 0
            if at != offset and (response.status_code != 200 or stop < self.files[name].nbytes):
                raise DownloadError(
                    f"{constants.ENDPOINT} does not serve parts of {self.id}/{name}. Try without a mirror or proxy."
                )
            for chunk in response.iter_bytes():
                transfer.advance(0)
                if wanted := chunk[max(offset - at, 0) : stop - at]:
                    yield wanted
                at += len(chunk)
                # A response that ends at `stop` is read to its end, which keeps its connection for the next.
                if at > stop:
                    return
        if at < stop:
            raise httpx.ReadError("the response ended early")


def list_repo(repo_id: str, revision: str | None = None) -> Repo:
    """The files at the top of a repository, and its GGUFs."""
    try:
        info = HfApi().model_info(repo_id, revision=revision, files_metadata=True, timeout=LISTING_SECONDS)
    except errors.HFValidationError:
        raise DownloadError(f"{repo_id} is not a Hub id. Write it as owner/name.") from None
    except _HUB_ERRORS as error:
        raise _explain(error, f"{repo_id} at revision {revision}" if revision else repo_id) from None
    except (ValueError, TypeError, KeyError):
        raise _not_the_hub(repo_id) from None
    files, ggufs = {}, {}
    for entry in info.siblings or []:
        *folders, name = entry.rfilename.split("/")
        depth = BUILD_DEPTH if is_gguf(PurePosixPath(name)) else 0
        if FILE_NAME.fullmatch(name) and len(folders) <= depth and all(map(_FOLDER_NAME.fullmatch, folders)):
            digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
            if entry.size is None or digest is None or not DIGEST.fullmatch(digest):
                raise _not_the_hub(repo_id)
            if not depth:
                files[name] = File(name, entry.size, digest)
            elif is_weights(path := PurePosixPath(entry.rfilename)):
                ggufs[path] = File(name, entry.size, digest)
    if info.sha is None or not DIGEST.fullmatch(info.sha):
        raise _not_the_hub(repo_id)
    return Repo(repo_id, info.sha, dict(sorted(files.items())), ggufs)


def _not_the_hub(repo_id: str) -> DownloadError:
    return DownloadError(
        f"{constants.ENDPOINT} gave no proper listing of {repo_id}. Check HF_ENDPOINT, and that this network "
        "needs no sign-in."
    )


def _may_pass(error: Exception) -> bool:
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in PASSING_STATUSES and not isinstance(error, errors.EgressLimitError)
    return isinstance(error, httpx.TransportError)


def _reason(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError):
        message = error.server_message or error.response.reason_phrase
        return f"HTTP {error.response.status_code}, {message.rstrip('.')}"
    return str(error).rstrip(".") or type(error).__name__


def _explain(error: Exception, what: str) -> DownloadError:
    if isinstance(error, errors.OfflineModeIsEnabled):
        return DownloadError(f"Cannot fetch {what} in offline mode. Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE.")
    if isinstance(error, errors.GatedRepoError):
        return DownloadError(f"{what} is gated. Accept its terms on its Hub page, then run `hf auth login`.")
    # To a stranger, the Hub answers 401 for a repository that does not exist.
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 404):
        return DownloadError(
            f"The Hub has no {what}, or none that you may read ({_reason(error)}). Check the spelling and HF_TOKEN; "
            "for a private repository, run `hf auth login`."
        )
    return DownloadError(
        f"Cannot fetch {what} from {constants.ENDPOINT} ({_reason(error)}). Check the network and run the same "
        "command again: it keeps what has arrived."
    )
