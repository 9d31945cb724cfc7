"""Where a reply ends: at a stop token, or at the token that completes a stop string."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlhf.lm.packing import Ids
from rlhf.lm.rendering import Renderer
from rlhf.lm.replies import Replies


@dataclass(frozen=True)
class StopStrings:
    renderer: Renderer
    strings: Sequence[str]

    def is_in_tail(self, ids: Ids, new: int) -> bool:
        """Whether one is found among the `new` last tokens, or reaches into them."""
        longest = max(len(string.encode()) for string in self.strings)
        return self._start_in(self.renderer.decode(ids[-new - longest :])) is not None

    def finish(self, prompts: list[Ids], replies: Replies) -> tuple[Replies, list[str]]:
        """The replies cut at their stop strings, and each one's text without its stop token or string."""
        ids, finished, texts = list(replies.ids), list(replies.finished), []
        for row, (prompt, written) in enumerate(zip(prompts, replies.without_stops, strict=True)):
            text = self.renderer.decode_reply(prompt, written)
            if self._start_in(text) is not None:
                ids[row], finished[row] = written[: self._length(prompt, written)], True
                text = self.renderer.decode_reply(prompt, ids[row])
            texts.append(text[: self._start_in(text)])
        return replace(replies, ids=ids, finished=finished), texts

    def _length(self, prompt: Ids, ids: Ids) -> int:
        def has_stopped(length: int) -> bool:
            return self._start_in(self.renderer.decode_reply(prompt, ids[:length])) is not None

        return bisect_left(range(len(ids) + 1), True, key=has_stopped)

    def _start_in(self, text: str) -> int | None:
        return min((at for string in self.strings if (at := text.find(string)) >= 0), default=None)
