"""Splits an answer into reasoning and content as it streams, by transformers' response templates."""

from kvpass.runtime.text.control_tokens import any_of
from kvpass.runtime.text.tokenizer import Tokenizer

_PROMPT_END = 256  # tokens; a template may open the reasoning itself, after the last message
_BREAK = "\ufdd2"  # not a character, so it is in no text


class ResponseReader:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        from transformers.utils.chat_parsing import ResponseParser  # this much of it needs no torch

        self._added = tokenizer.backend.added_tokens
        self._marks = any_of(each.content for each in self._added.values() if each.content.strip())
        self._specials = any_of(each.content for each in self._added.values() if each.special)
        self._longest = max((len(each.content) for each in self._added.values()), default=0)
        self._decode = tokenizer.stream(prompt[:-_PROMPT_END], special_tokens=True)
        self._plain_tail = ""
        prefix = "".join(map(self._spell, prompt[-_PROMPT_END:]))
        template = tokenizer.settings.response_template
        self._parser = ResponseParser(template, prefix=prefix)
        # Content that no delimiter opens runs to the end, so a later reasoning mark is text. Channels differ.
        others = dict(template["fields"])
        content = others.pop("content", {})
        self._content_parser = None
        if others.keys() == {"reasoning_content"} and not content.keys() & {"open", "open_pattern"}:
            self._content_parser = ResponseParser(template | {"fields": {"content": content}}, prefix="")
        self._started: set[str] = set()

    def read(self, token: int) -> tuple[str, str]:
        """The content and the reasoning that it adds. What may be the start of a delimiter is held back."""
        piece, parts = self._spell(token), []
        while piece and self._content_parser is not None:  # by characters: content may start within a token
            parts.append(self._sort(self._parser.feed(piece[0])))
            piece = piece[1:]
            if "content" in self._started:
                parts.append(self.finish())
                self._parser, self._content_parser = self._content_parser, None
        parts.append(self._sort(self._parser.feed(piece)))
        return "".join(content for content, _ in parts), "".join(reasoning for _, reasoning in parts)

    def finish(self) -> tuple[str, str]:
        """What was held back."""
        return self._sort(self._parser.finalize()[1])

    def _spell(self, token: int) -> str:
        """A control mark that is spelled out in ordinary tokens is broken up, so that it delimits nothing."""
        piece = self._decode(token)
        if token in self._added:
            self._plain_tail = ""
            return piece
        start, text = len(self._plain_tail), self._plain_tail + piece
        ends = [match.end() for match in self._marks.finditer(text) if match.end() > start]
        for end in reversed(ends):
            text = text[: end - 1] + _BREAK + text[end - 1 :]
        self._plain_tail = text[-self._longest :]
        return text[start:]

    def _sort(self, events: list[dict]) -> tuple[str, str]:
        found = {"content": "", "reasoning_content": ""}
        for event in events:
            if event["type"] == "region_chunk" and (field := event["field"]) in found:
                text = self._specials.sub("", event["text"]).replace(_BREAK, "")
                if text := text if field in self._started else text.lstrip():
                    self._started.add(field)
                    found[field] += text
        return found["content"], found["reasoning_content"]
