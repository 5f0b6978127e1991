"""A checkpoint on the Hub, judged from its headers alone."""

from pathlib import Path

from mlxglm.checkpoint.config import parse_config, parse_json_object
from mlxglm.checkpoint.hub import Repo, list_repo
from mlxglm.checkpoint.index import Checkpoint
from mlxglm.checkpoint.job import Job, Progress, quiet
from mlxglm.checkpoint.locate import AUDITED_REVISIONS
from mlxglm.checkpoint.manifest import File
from mlxglm.checkpoint.shards import FETCH_AGAIN, Shard, header_length, parse_shard
from mlxglm.errors import CheckpointError

FIRST_READ_BYTES = 128 << 10  # most of GLM-5.2's headers fit, so a shard costs one request
CONNECTIONS = 16


def remote_checkpoint(repo_id: str) -> Checkpoint:
    """Its paths are `owner/name/file` and do not exist, so it serves for planning only."""
    return inspect_repo(list_repo(repo_id, AUDITED_REVISIONS.get(repo_id)))


def inspect_repo(repo: Repo, progress: Progress = quiet) -> Checkpoint:
    if "config.json" not in repo.files or not _shard_files(repo):
        raise CheckpointError(f"{repo.id} holds no config.json with .safetensors files. Check the repository's name.")
    try:
        name = f"{repo.id}/config.json"
        raw_config = parse_json_object(repo.read("config.json", 0, repo.files["config.json"].nbytes, Job()), name)
        parse_config(raw_config, name)  # Refuses another architecture before its headers are read.
        return Checkpoint(Path(repo.id), raw_config, remote_shards(repo, progress))
    except CheckpointError as error:
        reason = str(error).replace(FETCH_AGAIN, "The fault is in the repository: choose another.")
        raise CheckpointError(f"{repo.id} cannot run as it is. {reason}") from None


def remote_shards(repo: Repo, progress: Progress = quiet) -> list[Shard]:
    files = _shard_files(repo)
    job = Job("Reading headers", sum(min(file.nbytes, FIRST_READ_BYTES) for file in files), progress)

    def read_header(file: File) -> Shard:
        path = Path(repo.id, file.name)
        data = repo.read(file.name, 0, min(file.nbytes, FIRST_READ_BYTES), job)
        end = 8 + header_length(path, data, file.nbytes)
        if end > len(data):
            job.advance(-len(data))
            data = repo.read(file.name, 0, end, job)
            job.advance(FIRST_READ_BYTES - end)
        return parse_shard(path, data[8:end], file.nbytes)

    return job.map(read_header, files, CONNECTIONS)


def _shard_files(repo: Repo) -> list[File]:
    return [file for file in repo.files.values() if file.name.endswith(".safetensors")]
