"""`rlhf push`. No key of a recipe uploads a model, so running somebody's recipe cannot."""

from pathlib import Path

from rlhf.errors import RunFailed, UserError
from rlhf.evaluating import find_run
from rlhf.terminal import note


def run(run: str, repository: str, public: bool) -> None:
    if (found := find_run(Path(run))) is None:
        raise UserError(f"{run} is not the folder of a finished run.")

    from huggingface_hub import HfApi, get_token

    if get_token() is None:
        raise UserError("Log in to the Hub first, with `hf auth login` or HF_TOKEN.")
    hub = HfApi()
    try:
        made = hub.create_repo(repository, private=not public, exist_ok=True)
        is_allowed = public or hub.repo_info(made.repo_id).private
        if is_allowed:
            hub.upload_folder(repo_id=made.repo_id, folder_path=found.model)
    except Exception as error:  # Its errors have no common base.
        raise RunFailed(f"Cannot push to {repository}: {error}") from error
    if not is_allowed:
        raise UserError(f"{made.repo_id} exists and is public. Add --public to push to it.")
    note(f"The model is at {made}")
