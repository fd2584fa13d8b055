"""What `precision=` and `unpad=` save and what they cost, against the same model without them.

The texts are the sentences of Python's language reference, as `pydoc` has it, so they change a
little with Python's version. The images are crops of scikit-learn's two sample photographs. A
decoder reads its text through a `State`, so that its keys and values are rounded as they are in a
conversation.
"""

import re
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import serrano_py as sr
from tests.benchmarks import models
from tests.benchmarks.functions import duration
from tests.benchmarks.timing import race

PRECISIONS = {"none": {}, "bfloat16": {"precision": "bfloat16"}, "int8": {"precision": "int8"}}
UNPAD = {"unpad": "attention_mask"}
UNPADDED = {"unpad": UNPAD, "unpad and int8": UNPAD | PRECISIONS["int8"]}
SENTENCES, BATCH, TEXTS, TOKENS, CROPS = 256, 32, 8, 256, 64


def sentences():
    prose = " ".join(" ".join(topics.values()).split())
    return list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,;()-]{20,400}\.", prose)))


def tokenizer_of(repository):
    return Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))


def cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def agreement(logits, exact):
    return f"{np.mean(logits.argmax(-1) == exact.argmax(-1)):.1%}"


class Encoder:
    name, options = "minilm", PRECISIONS | UNPADDED

    def __init__(self):
        tokenizer, texts = tokenizer_of("Xenova/all-MiniLM-L6-v2"), sentences()[:SENTENCES]
        tokenizer.enable_padding()
        self.batches = []
        for first in range(0, len(texts), BATCH):
            ids = np.array([x.ids for x in tokenizer.encode_batch(texts[first : first + BATCH])])
            mask = (ids != 0).astype(np.int64)
            self.batches.append(
                {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            )
        padding = 1 - self.batches[0]["attention_mask"].mean()
        self.title = f"MiniLM, {BATCH} sentences with {padding:.0%} padding"

    def timed(self, model):
        return lambda: model.run(self.batches[0])

    def results(self, model):
        def embeddings(feeds):
            states = model.run(feeds)["last_hidden_state"]
            return (states * feeds["attention_mask"][..., None]).sum(1)

        return np.concatenate([*map(embeddings, self.batches)])

    def cost(self, got, exact):
        each = cosines(got, exact)
        return f"cosine {each.mean():.5f}, at worst {each.min():.5f}"


class Decoder:
    title, name, options = f"GPT-2, a token after {TOKENS}", "gpt2", PRECISIONS

    def __init__(self):
        ids = tokenizer_of("openai-community/gpt2").encode(" ".join(sentences())).ids
        self.texts = np.reshape(ids[: TEXTS * TOKENS], (TEXTS, 1, TOKENS))

    def read(self, model, ids):
        """The logits for a text, and the state after it."""
        empty = {name: models.feeds_of("gpt2", 1, 1)[name] for name in models.PAST}
        state = sr.State(model, empty, {x: x.replace("past", "present") for x in models.PAST})
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        return model.run(feeds, state=state)["logits"][0], state

    def timed(self, model):
        return Continuing(model, self.read(model, self.texts[0])[1])

    def results(self, model):
        return np.concatenate([self.read(model, ids)[0][:-1] for ids in self.texts])

    def cost(self, got, exact):
        following = self.texts[:, 0, 1:].ravel()
        shifted = got - got.max(1, keepdims=True)
        losses = np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(got)), following]
        return f"perplexity {np.exp(losses.mean()):.2f}, same top token {agreement(got, exact)}"


class Continuing:
    """Each call decodes one more token after a state's text. Now and then it starts again."""

    def __init__(self, model, start, longest=32):
        self.model, self.start, self.longest, self.calls = model, start, longest, 0

    def __call__(self):
        if not (done := self.calls % self.longest):
            self.state = self.start.copy()
        mask, self.calls = np.ones((1, TOKENS + done + 1), np.int64), self.calls + 1
        self.model.run({"input_ids": [[13]], "attention_mask": mask}, state=self.state)


class Classifier:
    title, name, options = "ResNet-50, one image", "resnet50", PRECISIONS

    def __init__(self):
        from sklearn.datasets import load_sample_images  # noqa: PLC0415

        rng, photographs = np.random.default_rng(0), load_sample_images().images
        corners = rng.integers(0, np.subtract(photographs[0].shape[:2], 224), (CROPS, 2))
        crops = [photographs[i % 2][y : y + 224, x : x + 224] for i, (y, x) in enumerate(corners)]
        pixels = (np.array(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        self.pixels = np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)

    def timed(self, model):
        return lambda: model(pixels=self.pixels[:1])

    def results(self, model):
        return model(pixels=self.pixels)["logits"]

    def cost(self, got, exact):
        each = cosines(*(x - x.mean(1, keepdims=True) for x in (got, exact)))
        return f"cosine {each.mean():.5f}, same top class {agreement(got, exact)}"


def table():
    lines = ["| Work | Options | Time | Ratio | Against float32 |", "| --- " * 5 + "|"]
    for case in (Encoder(), Decoder(), Classifier()):
        path = models.path_of(case.name)
        loaded = {name: sr.load(path, **options) for name, options in case.options.items()}
        times = race({name: case.timed(model) for name, model in loaded.items()})
        exact = case.results(loaded["none"])
        for name, model in loaded.items():
            cost = case.cost(case.results(model), exact)
            cells = [case.title * (name == "none"), name, duration(times[name])]
            cells += [f"{times[name] / times['none']:.2f}", cost]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
