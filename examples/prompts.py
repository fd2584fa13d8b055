"""From messages to a prompt's tokens, in which only the template can write a control token.

A tokenizer finds `<|im_start|>` wherever it is spelt, so a message could begin a turn of its own.
Tokenizing the messages apart from the template would stop that, but would change ordinary text too,
since tokens reach across the seams. So the prompt stays one string. What messages spell is marked
on its way through the template, and if any of that would become a control token, the prompt goes
to a twin of the tokenizer, which knows the control tokens only under secret names.
"""

import functools
import json
import re
import secrets

from templates import ChatTemplate, Message
from tokenizers import Tokenizer


def secret() -> str:
    """Digits, which come unchanged through a template's filters and a tokenizer's normalizer."""
    return str(10**15 + secrets.randbelow(10**15))


class Prompter:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self.template, self.tokenizer = template, tokenizer
        #: The special tokens, and other added ones that the template writes, such as `<tool_call>`.
        #: A single character of the vocabulary is left out: text has no other way to spell it.
        self.controls = {
            number: token.content
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content.strip() and template.mentions(token.content))
            if len(token.content) > 1 or tokenizer.model.token_to_id(token.content) is None
        }
        self.aliases = {number: secret() for number in self.controls}
        whole = sorted(self.controls.values(), key=len, reverse=True)
        # A template that joins or edits messages may finish a token that one of them only begins.
        self.patterns = [any_of([*whole, *{token[0] for token in whole}]), any_of(whole)]

    def tokens(self, messages: list[Message]) -> list[int]:
        prompt, quoted = self.render(messages)
        # Unlike encode, this releases the GIL. The template has written the special tokens.
        (encoding,) = self.tokenizer.encode_batch([prompt], add_special_tokens=False)
        found = [
            x for x in zip(encoding.ids, encoding.offsets, strict=True) if x[0] in self.controls
        ]
        # One that is not spelt exactly is a lookalike, which a normalizer has turned into it.
        matches = [(prompt.find(self.controls[number], *span), number) for number, span in found]
        own = [(start, number) for start, number in matches if start >= 0 and start not in quoted]
        if len(own) == len(found):
            return encoding.ids
        pieces, end = [], 0
        for start, number in own:
            pieces += prompt[end:start], self.aliases[number]
            end = start + len(self.controls[number])
        aliased = "".join([*pieces, prompt[end:]])
        return self.twin.encode_batch_fast([aliased], add_special_tokens=False)[0].ids

    def render(self, messages: list[Message]) -> tuple[str, set[int]]:
        """The prompt, and the offsets in it where a message may begin a control token.

        If marks change what the template does, only whole tokens get them. So a template always
        treats ordinary text as it would in Transformers.
        """
        plain = self.template.render(messages)
        for pattern in self.patterns:
            prompt, quoted = self.render_marked(messages, pattern)
            if prompt == plain:
                break
        return prompt, quoted

    def render_marked(self, messages: list[Message], pattern: re.Pattern) -> tuple[str, set[int]]:
        opening, closing = secret(), secret()
        mark = functools.partial(pattern.sub, lambda match: opening + match[0] + closing)
        marked = self.template.render([{k: mark(v) for k, v in each.items()} for each in messages])
        prompt, *pieces = marked.split(opening)
        prompt, quoted = prompt.replace(closing, ""), set[int]()
        for piece in pieces:
            # A template that cuts a message at a token, as some do at `</think>`, leaves no pair.
            if pattern.fullmatch(piece, 0, end := piece.find(closing)):
                quoted.update(range(len(prompt), len(prompt) + end))
            prompt += piece.replace(closing, "")
        return prompt, quoted

    @functools.cached_property
    def twin(self) -> Tokenizer:
        """The same ids, with an alias for each control token, in the vocabulary too."""
        description = json.loads(self.tokenizer.to_str())
        model, names = description["model"], {self.controls[n]: x for n, x in self.aliases.items()}
        for token in description["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(piece, piece): n for piece, n in model["vocab"].items()}
        else:
            model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            pairs = model["merges"]
            model["merges"] = [(a, b) for a, b in pairs if names.keys().isdisjoint((a, b, a + b))]
        return Tokenizer.from_str(json.dumps(description))


def any_of(texts: list[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")
