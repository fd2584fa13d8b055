"""Text generation with 4-bit SmolLM2, against ONNX Runtime GenAI."""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import serrano_py as sr
from serrano_py.generation import Generator
from tests.benchmarks import models
from tests.benchmarks.runtimes import GENAI, OURS, THREADS
from tests.benchmarks.timing import REST_SECONDS, ROUNDS

SHORT, LONG, STEPS, STREAMS = 32, 1000, 48, 8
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
    def __init__(self, path):
        import onnxruntime_genai  # noqa: PLC0415  (once `runtimes` has turned its telemetry off)

        self.api, config = onnxruntime_genai, onnxruntime_genai.Config(str(path.parent))
        options = {"session_options": {"intra_op_num_threads": THREADS}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self.model = self.api.Model(config)

    def stream(self, prompt, count):
        return (tokens[0] for tokens in self._steps([prompt], count))

    def together(self, prompts, count):
        return np.transpose(list(self._steps(prompts, count))).tolist()

    def _steps(self, prompts, count):
        settings, length = self.api.GeneratorParams(self.model), len(prompts[0]) + count + 1
        settings.set_search_options(max_length=length, min_length=length, batch_size=len(prompts))
        generator = self.api.Generator(self.model, settings)
        generator.append_tokens(np.array(prompts, np.int32))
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
    path = models.path_of("smollm2-int4")
    contenders = {OURS: Ours(path), GENAI: GenAI(path)}
    # Each rounds the activations in its own way, so only the tokens of a clear answer must agree.
    answer = list(contenders[GENAI].stream(QUESTION, 6))
    assert list(contenders[OURS].stream(QUESTION, 6)) == answer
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
    lines = [f"| Work | {OURS} | {GENAI} | Ratio |", "| --- " * 4 + "|"]
    for what, ours, theirs in results():
        lines.append(f"| {what} | {ours:,.1f} ms | {theirs:,.1f} ms | {ours / theirs:.2f} |")
    return "\n".join(lines)
