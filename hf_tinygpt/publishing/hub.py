"""`hf_tinygpt.push`: a model and its card to the Hub, and nothing else from its folder."""

import os
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, validate_repo_id
from safetensors import SafetensorError

from ..inference.loading import check_has_config, check_settings_files
from ..model.hub_tinygpt import SETTINGS_FILES, Card, Files, read_files
from ..runtime.errors import InputError
from ..runtime.terminal import format_size, say
from .edits import read_card
from .sources import model_folder, tokenizer_files
from .uploader import PackageUploader

TIMEOUT_SECONDS = 30


def push(model: str | os.PathLike[str], repo: str, *, public: bool = False, token: str | None = None) -> str:
    """Upload the model in a folder, or copy one from the Hub, to `repo` (OWNER/NAME). Returns the repo's address."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise InputError(f"{repo!r} is not a repo name. Write OWNER/NAME. ({error})") from error
    if "/" not in repo:
        raise InputError(f"{repo!r} lacks its owner. Write OWNER/{repo}, with your Hub user name or organisation.")
    source, api = os.path.expanduser(model), PackageUploader(token=token)
    folder = model_folder(source, api)
    check_has_config(folder, source)
    if not any(folder.glob("model*.safetensors")):
        raise InputError(f"{source} has no model.safetensors. Load the model, and call save_pretrained.")
    check_settings_files(folder)
    tokenizer, card = tokenizer_files(folder, source), read_card(folder)
    if not (token or huggingface_hub.get_token()):
        raise InputError("There is no Hub token. Run `hf auth login`, or set HF_TOKEN to a token with write access.")

    try:
        return _upload(api, repo, folder, tokenizer, card, public)
    except HfHubHTTPError as error:
        raise InputError(_explain(error, repo)) from error
    except OfflineModeIsEnabled as error:
        raise InputError("HF_HUB_OFFLINE is set, so nothing was sent. Unset it.") from error
    except (httpx.TransportError, LocalEntryNotFoundError, RuntimeError) as error:  # the last two wrap the cause
        if isinstance(error.__cause__, HfHubHTTPError):
            raise InputError(_explain(error.__cause__, repo)) from error
        raise InputError(
            f"The Hub at {api.endpoint} could not be reached: {error.__cause__ or error}. "
            "Check the network, and push again."
        ) from error
    except SafetensorError as error:
        raise InputError(f"The model.safetensors in {source} is damaged: {error}. Save the model again.") from error
    except InputError:
        raise
    except ValueError as error:  # the card's metadata, or a damaged file in the repo
        raise InputError(f"Nothing was sent to {repo}. Check the README.md here and there: {error}") from error


def _upload(api: PackageUploader, repo: str, folder: Path, tokenizer: Files, card: Card, public: bool) -> str:
    existing = _existing_repo(api, repo)
    if existing and existing.private is False and not public:
        raise InputError(f"{repo} exists and is public, so nothing was sent. Add --public, or choose another name.")
    stays_private = bool(existing and existing.private and public)

    say(f"Sending to {repo} ({'public' if public and not stays_private else 'private'}):")
    _, changes = api.upload(repo, folder, tokenizer | read_files(folder, SETTINGS_FILES), card, private=not public)
    sent = {each.path_in_repo: each.upload_info.size for each in changes if isinstance(each, CommitOperationAdd)}
    for name, size in sorted(sent.items()):
        say(f"  {name:28}{format_size(size):>10}")
    if kept := sorted(tokenizer.keys() - sent.keys()):
        say(f"Kept what was changed on the Hub: {', '.join(kept)}")
    if removed := [each.path_in_repo for each in changes if each.path_in_repo not in sent]:
        say(f"Removed an earlier model's {', '.join(removed)}")
    if stays_private:
        say(f"Warning: {repo} was private, and stays so: its history would show too. Change that in its settings.")
    return f"{api.endpoint}/{repo}"


def _existing_repo(api: HfApi, repo: str) -> huggingface_hub.ModelInfo | None:
    try:
        return api.model_info(repo, timeout=TIMEOUT_SECONDS)
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 404):  # the Hub does not say whether a repo that it hides exists
            return None
        raise


def _explain(error: HfHubHTTPError, repo: str) -> str:
    """The server's own reason, then what usually helps."""
    status, reason = error.response.status_code, error.server_message or error.response.reason_phrase
    advice = "Try again later." if status == 429 or status >= 500 else ""
    if status == 401:
        advice = "It does not accept your token. Run `hf auth login`, or set HF_TOKEN, with a new one."
    elif status in (403, 404) and not re.search("(?i)storage|quota|limit", reason):
        advice = (
            f"If your token has no permission to write to {repo}, use one with write access, and an OWNER that is you "
            "or one of your organisations."
        )
    elif status == 412:
        advice = "The repo was changed during the upload, and that change is safe. Push again."
    return f"Nothing was sent. The Hub answered {status}: {reason.rstrip('.')}. {advice}".rstrip()
