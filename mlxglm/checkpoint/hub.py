"""The Hugging Face Hub: a repository's files, and any range of their bytes.

huggingface_hub supplies the endpoint, token, offline mode, redirects and rate limits. Its own `hf_hub_download` is
not used: over HTTP and over Xet alike it deletes a partial file when it stops, and a shard is up to 10 GB.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from huggingface_hub import HfApi, constants, errors, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers, http_stream_backoff, httpx  # type: ignore[attr-defined]

from mlxglm.checkpoint.job import Job
from mlxglm.checkpoint.manifest import DIGEST, FILE_NAME, File
from mlxglm.errors import DownloadError

log = logging.getLogger(__name__)

LISTING_SECONDS = 30
# Between attempts that bring no byte. About ten minutes in all, to outlast a router's restart.
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30, *[60] * 9)
PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
_HUB_ERRORS = (httpx.HTTPError, httpx.InvalidURL, errors.OfflineModeIsEnabled)


@dataclass(frozen=True)
class Repo:
    id: str
    revision: str  # a commit, so that the files cannot change during a download
    files: dict[str, File]

    def read(self, name: str, offset: int, nbytes: int, job: Job) -> bytes:
        return b"".join(self.stream(name, offset, nbytes, job))

    def stream(self, name: str, offset: int, nbytes: int, job: Job) -> Iterator[bytes]:
        """Exactly those bytes, over as many connections as it takes."""
        stop, waits = offset + nbytes, iter(RETRY_SECONDS)
        while offset < stop:
            try:
                for chunk in self._request(name, offset, stop, job):
                    yield chunk
                    job.advance(len(chunk))
                    offset, waits = offset + len(chunk), iter(RETRY_SECONDS)
            except _HUB_ERRORS as error:
                if not _may_pass(error) or (seconds := next(waits, None)) is None:
                    raise _explain(error, f"{self.id}/{name}") from None
                log.warning("%s: %s. Resuming in %g s.", name, _reason(error), seconds)
                job.pause(seconds)

    def _request(self, name: str, offset: int, stop: int, job: Job) -> Iterator[bytes]:
        # Each attempt starts at the Hub, because the signed address that it redirects to expires.
        headers = build_hf_headers(library_name="mlxglm") | {"Accept-Encoding": "identity"}
        if stop - offset < self.files[name].nbytes:
            headers["Range"] = f"bytes={offset}-{stop - 1}"
        with http_stream_backoff(
            "GET",
            hf_hub_url(self.id, name, revision=self.revision),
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
                job.advance(0)
                if wanted := chunk[max(offset - at, 0) : stop - at]:
                    yield wanted
                at += len(chunk)
                # A response that ends at `stop` is read to its end, which keeps its connection for the next.
                if at > stop:
                    return
        if at < stop:
            raise httpx.ReadError("the response ended early")


def list_repo(repo_id: str, revision: str | None = None) -> Repo:
    """The checkpoint's files at the top of a repository."""
    try:
        info = HfApi().model_info(repo_id, revision=revision, files_metadata=True, timeout=LISTING_SECONDS)
    except errors.HFValidationError:
        raise DownloadError(f"{repo_id} is not a Hub id. Write it as owner/name.") from None
    except _HUB_ERRORS as error:
        raise _explain(error, f"{repo_id} at revision {revision}" if revision else repo_id) from None
    except (ValueError, TypeError, KeyError):
        raise _not_the_hub(repo_id) from None
    files = {}
    for entry in info.siblings or []:
        if FILE_NAME.fullmatch(entry.rfilename):
            digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
            if entry.size is None or digest is None or not DIGEST.fullmatch(digest):
                raise _not_the_hub(repo_id)
            files[entry.rfilename] = File(entry.rfilename, entry.size, digest)
    if info.sha is None or not DIGEST.fullmatch(info.sha):
        raise _not_the_hub(repo_id)
    return Repo(repo_id, info.sha, dict(sorted(files.items())))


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
