"""`mlxglm batch`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from mlxglm.api.request import RequestDefaults
from mlxglm.cli import flags
from mlxglm.cli.startup import find_model
from mlxglm.settings import MAX_BATCH
from mlxglm.system.awake import Awake


@flags.with_groups(defaults=flags.request_flags, values=flags.run_flags)
def batch(
    model: flags.Model,
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests, as for OpenAI's Batch API.")],
    output: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Each result is appended as it finishes.")],
    defaults: flags.Values,
    values: flags.Values,
    chat_template: flags.ChatTemplate = None,
) -> None:
    """Answer a file of requests, many at once. Run it again to go on after an interruption.

    Sampling flags set the defaults for requests.
    """
    from mlxglm.batch.run import Job, run_job
    from mlxglm.hub.locate import name_of
    from mlxglm.terminal.progress import progress_bar

    launch = find_model(model, {"batch": MAX_BATCH} | values, chat_template)
    logging.getLogger("mlxglm.prompt_cache.cache").setLevel(logging.WARNING)  # It would log a line for each request.
    job = Job(source.expanduser(), output.expanduser(), RequestDefaults(name_of(model), **defaults), chat_template)
    with Awake(), progress_bar() as show:
        run_job(job, *launch, lambda own: launch._replace(settings=own).load(), lambda status: show(*status.describe()))
