"""Text generation with 4-bit SmolLM2, against ONNX Runtime GenAI.

Decoding is greedy, and a figure is the median of rounds that the two take in turns. GenAI gets the
concurrent streams as one batch, and a thread for each of the two that overlap.
"""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import serrano_py as sr
from serrano_py.generation import Generator
from tests.benchmarks import models
from tests.benchmarks.runtimes import GENAI, OURS, THREADS
from tests.benchmarks.timing import REST_SECONDS

SHORT, LONG, STEPS, STREAMS = 32, 1000, 48, 8
ROUNDS = 3
#: GenAI holds the GIL while it takes tokens, so other streams go on only between a prompt's chunks.
#: Large chunks suit the prompt, and small ones the other streams.
CHUNKS = 128, 16
#: In the model's tokens: the user's "What is the capital of France?", and the start of a reply.
QUESTION = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]


class Ours:
    def __init__(self, path):
        self.model = sr.load(path)

    def stream(self, prompt, count):
        return Generator(self.model).stream(prompt, count)

    def together(self, prompts, count):
        async def listen(prompt):
            return [token async for token in Generator(self.model).stream_async(prompt, count)]

        async def everyone():
            return await asyncio.gather(*map(listen, prompts))

        return asyncio.run(everyone())


class GenAI:
    def __init__(self, path, chunk):
        import onnxruntime_genai  # noqa: PLC0415  (once `runtimes` has turned its telemetry off)

        self.api, config = onnxruntime_genai, onnxruntime_genai.Config(str(path.parent))
        options = {"session_options": {"intra_op_num_threads": THREADS}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self.model, self.chunk = self.api.Model(config), chunk

    def stream(self, prompt, count):
        return (tokens[0] for tokens in self._steps([prompt], count))

    def together(self, prompts, count):
        return np.transpose(list(self._steps(prompts, count))).tolist()

    def _steps(self, prompts, count):
        settings, length = self.api.GeneratorParams(self.model), len(prompts[0]) + count + 1
        settings.set_search_options(max_length=length, min_length=length, batch_size=len(prompts))
        generator = self.api.Generator(self.model, settings)
        tokens = np.array(prompts, np.int32)
        chunk = self.chunk if len(prompts) == 1 else tokens.shape[1]  # a batch must come whole
        for first in range(0, tokens.shape[1], chunk):
            generator.append_tokens(tokens[:, first : first + chunk])
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens().tolist()


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(1000, 20_000, length).tolist()


def one_stream(runtime, length):
    prompt, began = prompt_of(length), time.perf_counter()
    stamps = [time.perf_counter() for _ in runtime.stream(prompt, STEPS)]
    return {
        f"A prompt of {length:,}: time to the first token": stamps[0] - began,
        f"A token after {length:,}": np.diff(stamps).mean(),
    }


def many_streams(runtime):
    prompts, began = [prompt_of(SHORT, seed) for seed in range(STREAMS)], time.perf_counter()
    runtime.together(prompts, STEPS)
    return {f"{STREAMS} streams with prompts of {SHORT}, in all": time.perf_counter() - began}


def interrupted_stream(runtime):
    def arrive():
        next(runtime.stream(prompt_of(LONG), 1))
        return time.perf_counter()

    stream = runtime.stream(prompt_of(SHORT), LONG)
    next(stream)
    with ThreadPoolExecutor(1) as pool:
        stamps, arrival = [time.perf_counter()], pool.submit(arrive)
        for _ in stream:
            stamps.append(time.perf_counter())
            if arrival.done():
                break
    return {
        f"The longest gap in a stream while a prompt of {LONG:,} arrives": np.diff(stamps).max(),
        "Its mean gap meanwhile": np.diff(stamps).mean(),
        "That prompt's time to the first token": arrival.result() - stamps[0],
    }


MEASURES = [
    lambda runtime: one_stream(runtime, SHORT),
    lambda runtime: one_stream(runtime, LONG),
    many_streams,
    interrupted_stream,
]


def results():
    # GenAI needs a file of its own to compute the logits of a prompt's last token alone.
    pruned = models.path_of("smollm2-int4-pruned")
    contenders = {OURS: Ours(models.path_of("smollm2-int4"))}
    contenders |= {chunk: GenAI(pruned, chunk) for chunk in CHUNKS}
    # Each rounds the activations in its own way, so only the tokens of a clear answer must agree.
    answer = list(contenders[OURS].stream(QUESTION, 6))
    assert all(list(each.stream(QUESTION, 6)) == answer for each in contenders.values())
    assert all(each.together([QUESTION] * 2, 6) == [answer] * 2 for each in contenders.values())
    for measure in MEASURES:
        rounds = {name: [] for name in contenders}
        for _ in range(1 + ROUNDS):  # the first one compiles
            for name, runtime in contenders.items():
                time.sleep(REST_SECONDS)
                rounds[name].append(measure(runtime))
        for what in rounds[OURS][0]:
            yield what, *(1e3 * np.median([x[what] for x in each[1:]]) for each in rounds.values())


def table():
    peers = " | ".join(f"{GENAI}, chunks of {chunk} | Ratio" for chunk in CHUNKS)
    lines = [f"| Work | {OURS} | {peers} |", "| --- " * (2 + 2 * len(CHUNKS)) + "|"]
    for what, ours, *theirs in results():
        cells = " | ".join(f"{each:,.1f} ms | {ours / each:.2f}" for each in theirs)
        lines.append(f"| {what} | {ours:,.1f} ms | {cells} |")
    return "\n".join(lines)
