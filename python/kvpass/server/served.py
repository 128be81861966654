"""The model that is served: it turns the body of a request into answers that have not started."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kvpass.runtime.generation import Generation
from kvpass.runtime.model import MAX_ANSWERS, Model
from kvpass.runtime.prompts import Prompt
from kvpass.runtime.text.options import OPTIONS, Decoding
from kvpass.server.bodies import Body, ChatBody, CompletionBody
from kvpass.server.choices import ChatChoice, Choice, TextChoice
from kvpass.server.errors import ApiError
from kvpass.server.images import ImageDecoder

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MESSAGE_KEYS = ("role", "name", "tool_calls", "tool_call_id", "reasoning_content", "reasoning")


class Order(NamedTuple):
    """A request that has been read. `prepare` encodes its prompts, and may refuse them."""

    body: Body
    answers: int
    prepare: Callable[[], list[Choice]]
    needs_device: bool = False  # to prepare


def _part(part: Any, images: ImageDecoder) -> dict[str, Any]:
    """Made anew, as the runtime would take a path for an image."""
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in ("text", "refusal"):
        return {"type": "text", "text": part.get(kind)}
    if kind != "image_url":
        raise ApiError(400, "the parts of a content must be of the type text or image_url", None, "messages")
    url = part.get("image_url")
    return {"type": "image", "image": images.decode(url.get("url") if isinstance(url, dict) else url)}


def _message(given: dict[str, Any], images: ImageDecoder) -> dict[str, Any]:
    if given.get("role") not in _ROLES:
        raise ApiError(400, f"a message's role must be one of {', '.join(_ROLES)}", None, "messages")
    if lacked := [key for key in ("function_call", "audio") if given.get(key)]:
        raise ApiError(
            400, f"kvpass does not support a message's {lacked[0]}", "unsupported_parameter", "messages"
        )
    content = given.get("content")
    content = [_part(each, images) for each in content] if isinstance(content, list) else content
    return {key: given.get(key) for key in _MESSAGE_KEYS} | {"content": content}


@dataclass(frozen=True)
class Served:
    model: Model
    names: list[str]  # it is listed by the first
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # unless a request has its own
    keywords: dict[str, Any] = field(default_factory=dict)  # of `generate`, for every answer

    def check_name(self, name: str) -> None:
        if name and name not in self.names:
            message = f"the model {name!r:.80} is not here; this server has {self.names[0]!r}"
            raise ApiError(404, message, "model_not_found", "model")

    def read_chat(self, data: bytes) -> Order:
        body, images = ChatBody.parse(data), ImageDecoder()
        self.check_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", None, "top_logprobs")
        messages = [_message(each, images) for each in body.messages]
        keywords = body.keywords() | {
            "max_tokens": body.max_tokens
            if body.max_completion_tokens is None
            else body.max_completion_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
        }
        for_template = self.chat_template_kwargs | self._effort(body) | body.chat_template_kwargs

        def prepare() -> list[Choice]:
            answers = self._generate([Prompt(messages, chat_template_kwargs=for_template)], keywords)
            return [ChatChoice(each, self.model.tokenizer, body.logprobs) for each in answers]

        return Order(body, body.n, prepare, images.count > 0)

    def read_completion(self, data: bytes) -> Order:
        body = CompletionBody.parse(data)
        self.check_name(body.model)
        is_batch = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
        prompts = body.prompt if is_batch else [body.prompt]
        if len(prompts) * body.n > MAX_ANSWERS:
            raise ApiError(400, f"a request may ask for at most {MAX_ANSWERS} answers in all", None, "prompt")
        if not all(
            isinstance(each, str) or (isinstance(each, list) and set(map(type, each)) <= {int})
            for each in prompts
        ):
            raise ApiError(400, "prompt must be text or token ids, or a list of either", None, "prompt")
        self.model.cache.check_room(0, max(len(each) * isinstance(each, list) for each in prompts))
        scored = {"logprobs": body.logprobs, "prompt_logprobs": body.logprobs if body.echo else None}
        keywords = body.keywords() | scored
        choice = partial(TextChoice, tokenizer=self.model.tokenizer, has_logprobs=body.logprobs is not None)

        def prepare() -> list[Choice]:
            answers = self._generate([Prompt(each, raw=True) for each in prompts], keywords)
            return [
                choice(each, echoed=prompts[at // body.n] if body.echo else None)
                for at, each in enumerate(answers)
            ]

        return Order(body, len(prompts) * body.n, prepare)

    def _effort(self, body: ChatBody) -> dict[str, Any]:
        """As the keyword that the template knows."""
        effort, mentions = body.reasoning_effort, self.model.tokenizer.template_mentions
        if effort is None or (effort == "none" and not self.model.manifest.text.response_template):
            return {}
        keywords = {"reasoning_effort": effort} | ({"enable_thinking": False} if effort == "none" else {})
        if known := {name: value for name, value in keywords.items() if mentions(name)}:
            return known
        message = "the model's chat template has no such reasoning_effort"
        raise ApiError(400, message, "unsupported_parameter", "reasoning_effort")

    def _generate(self, prompts: list[Prompt], keywords: dict[str, Any]) -> list[Generation]:
        model, given = self.model, self.model.manifest.text.sampling | self.keywords | keywords
        decoding = Decoding(**{name: given.pop(name) for name in OPTIONS if name in given})
        answers = [
            answer
            for prompt in prompts
            for answer in model.answers(prompt._replace(tools=decoding.offered), decoding, **given)
        ]
        for answer in answers:
            answer.limit(max(model.cache.capacity - len(answer.prompt_ids), 1))
        return answers
