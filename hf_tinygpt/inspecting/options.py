"""The options of `inspect`."""

from dataclasses import dataclass

from ..runtime.options import DEVICE_HELP, Options, count, option

_SECTION = "Options"


@dataclass(frozen=True)
class InspectOptions(Options):
    job = "inspect"

    top: int = count(_SECTION, 1, 100, "How many of the likeliest next tokens to show.", 10)
    chat: bool = option(_SECTION, bool, bool, "Read the text as a user's message, in the chat template.", False)
    reply: str | None = option(_SECTION, str, str, "With --chat, a reply to read after the message.", metavar="TEXT")
    start_token: bool = option(_SECTION, bool, bool, "Read the text as the start of a document, as eval does.", False)
    device: str | None = option(_SECTION, str, str, DEVICE_HELP, metavar="D")

    def _conflicts(self) -> list[str]:
        if self.chat and self.start_token:
            return ["With --chat, the template decides on a start token. Leave out --start-token."]
        if self.reply is not None and not self.chat:
            return ["--reply is the answer to a message. Add --chat."]
        return []
