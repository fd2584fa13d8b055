"""A generator's streams against a decoder in NumPy that keeps no KV cache."""

import asyncio
import copy
import gc
import weakref
from types import SimpleNamespace

import anyio
import numpy as np
import pytest

import serrano_py as sr
from serrano_py.executor.growing import GrowingArray
from serrano_py.generation import Generator, decoders
from tests.generation.tiny import HEADS, POSITIONS, VOCABULARY, WEIGHTS, WIDTH, decoder, greedy

LONG = np.random.default_rng(0).integers(0, VOCABULARY, 300).tolist()


@pytest.fixture(scope="module")
def model():
    return decoder()


class Runs:
    count = 0

    def run_will_begin(self, run):
        self.count += 1


async def collected(stream):
    return [token async for token in stream]


@pytest.mark.parametrize("length", [1, 5, 128, 129, 300])
def test_greedy_tokens(model, length):
    prompt = np.array(LONG[:length])
    assert list(Generator(model).stream(prompt, max_tokens=40)) == greedy(LONG[:length], 40)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_async_stream(model, backend):
    stream = Generator(model).stream_async(LONG, max_tokens=5)
    assert anyio.run(collected, stream, backend=backend) == greedy(LONG, 5)


def test_a_shared_start_is_not_computed_again(model):
    generator = Generator(model)
    answer = list(generator.stream(LONG, max_tokens=3))
    assert generator.tokens == LONG + answer
    twin = generator.copy()
    for each, prompt in [
        (generator, [*LONG, *answer, 1, 2]),
        (twin, [*LONG[:290], 3]),
        (generator, LONG[:280]),
        (twin, LONG),
    ]:
        runs = Runs()
        assert list(each.stream(prompt, max_tokens=3, delegate=runs)) == greedy(prompt, 3)
        assert runs.count == 3


def test_a_cache_of_other_parameters_is_dropped():
    model, changed = decoder(), {"qkv": -WEIGHTS["qkv"]}
    generator = Generator(model)
    list(generator.stream(LONG[:9], max_tokens=2))
    model.update(changed)
    assert list(generator.stream(LONG[:9], max_tokens=9)) == greedy(LONG[:9], 9, WEIGHTS | changed)
    unread = generator.stream(LONG[:9], max_tokens=9)
    model.update(WEIGHTS)
    assert list(unread) == greedy(LONG[:9], 9)


@pytest.mark.parametrize("when", ["between runs", "run_will_begin"])
def test_an_update_in_mid_stream_never_meets_the_old_cache(when):
    model, changed = decoder(), {"qkv": -WEIGHTS["qkv"]}
    updates = []
    updater = SimpleNamespace(run_will_begin=lambda _: updates and model.update(updates.pop()))
    stream = Generator(model).stream(LONG[:9], max_tokens=12, delegate=updater)
    first = [next(stream), next(stream)]
    (model.update if when == "between runs" else updates.append)(changed)
    assert list(stream) == greedy([*LONG[:9], *first], 10, WEIGHTS | changed)


def test_a_stream_goes_on_under_an_update_in_every_run(monkeypatch):
    monkeypatch.setattr("serrano_py.generation.decoders._CHUNK", 2)
    model = decoder()
    updater = SimpleNamespace(run_will_begin=lambda _: model.update(WEIGHTS))
    assert list(Generator(model).stream(LONG[:9], 4, delegate=updater)) == greedy(LONG[:9], 4)


def test_a_stop_token_is_not_given_out(model):
    want, generator = greedy([1], 8), Generator(model)
    assert list(generator.stream([1], stop=[want[5]])) == want[: want.index(want[5])]
    assert want[5] not in generator.tokens[1:]


def test_a_seed_fixes_a_stream_in_company(model):
    jobs = [{"prompt": LONG[: 1 + 40 * i], "temperature": 1.0, "seed": i} for i in range(4)]

    async def together():
        streams = [Generator(model).stream_async(**job, max_tokens=20) for job in jobs]
        return await asyncio.gather(*map(collected, streams))

    alone = [list(Generator(model).stream(**job, max_tokens=20)) for job in jobs]
    assert asyncio.run(together()) == alone


def test_a_new_stream_ends_the_last_unless_that_is_computing(model):
    generator = Generator(model)
    next(first := generator.stream([1]))
    assert list(generator.stream([2], max_tokens=4)) == greedy([2], 4)
    assert list(first) == []

    class Intruder:
        def run_will_begin(self, run):
            generator.stream([3])

    with pytest.raises(sr.InputError, match="another stream"):
        list(generator.stream([1], delegate=Intruder()))
    assert list(generator.stream([2], max_tokens=4)) == greedy([2], 4)


def test_only_a_first_token_is_refused():
    async def scene():
        async with sr.Scheduler(workers=1, max_pending=1) as scheduler:
            model, entered, release = decoder(scheduler=scheduler), asyncio.Event(), asyncio.Event()

            class Holder:
                async def operator_will_begin_computation(self, op):
                    entered.set()
                    await release.wait()

            running = Generator(model).stream_async([1], max_tokens=3)
            first = await anext(running)
            other = Generator(model).stream_async([2], max_tokens=1, delegate=Holder())
            held = asyncio.ensure_future(collected(other))
            await entered.wait()
            with pytest.raises(sr.OverloadedError):
                await anext(Generator(model).stream_async([3]))
            assert [first, *await collected(running)] == greedy([1], 3)
            release.set()
            await held

    asyncio.run(scene())


@pytest.mark.parametrize(
    "prompt", [[], "text", [[1]], [1.5], [-1], [VOCABULARY], [1] * (POSITIONS + 1), None]
)
def test_a_bad_prompt_leaves_the_generator_usable(model, prompt):
    generator = Generator(model)
    with pytest.raises(sr.InputError):
        list(generator.stream(prompt))
    assert list(generator.stream([1, 1], max_tokens=4)) == greedy([1, 1], 4)


def test_a_model_that_is_no_decoder():
    graph = sr.Graph()
    graph.output("y", graph.input("input_ids", (1, "n")) * 2)
    with pytest.raises(sr.ModelError, match=r"past_key_values.*logits"):
        Generator(sr.Model(graph))


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(decoders, "_CHUNK", 128)


@pytest.fixture
def held(monkeypatch):
    """A function for how many tokens all new KV caches have room for. The collector is off."""
    owners, allocate = [], GrowingArray.starting_with

    def recording(*arguments):
        array = allocate(*arguments)
        memory = array.block.memory
        owner = memory if memory.base is None else memory.base
        owners.append((weakref.ref(owner), memory.nbytes))
        return array

    monkeypatch.setattr(GrowingArray, "starting_with", recording)
    gc.disable()
    yield lambda: sum(n for owner, n in owners if owner() is not None) / (2 * HEADS * WIDTH * 4)
    gc.enable()


def test_generators_share_a_decoder_that_keeps_no_model_alive():
    model = decoder()
    first, second = Generator(model), Generator(model)
    assert first._decoder is second._decoder
    parameters = weakref.ref(model._parameters)
    del model
    assert list(first.stream(LONG[:5], 3)) == list(second.stream(LONG[:5], 3))
    del first, second
    gc.collect()
    assert parameters() is None


@pytest.mark.parametrize("on", ["model", "node"])
def test_a_service_that_is_its_own_models_delegate_is_collected(on):
    class Service:
        def __init__(self):
            graph = decoder().graph
            if on == "node":
                graph.operations[-1].operator.computation_delegate = self
            self.model = sr.Model(graph, delegate=self if on == "model" else None)

        def run_did_end(self, *_):
            pass

        def operator_did_end_computation(self, *_):
            pass

    service = Service()
    assert list(Generator(service.model).stream(LONG, 3)) == greedy(LONG, 3)
    service = weakref.ref(service)
    gc.collect()
    assert service() is None


def test_a_deep_copy_shares_the_model_as_a_copy_does(model):
    generator = Generator(model)
    answer = list(generator.stream(LONG[:5], 3))
    twin, prompt = copy.deepcopy(generator), [*LONG[:5], *answer, 1]
    assert list(twin.stream(prompt, 3)) == greedy(prompt, 3) and twin.reused == 7
    assert generator.tokens == LONG[:5] + answer


def test_memory_follows_a_streams_length_and_returns(model, held):
    generator = Generator(model)
    for length, _ in enumerate(generator.stream(LONG[:1], max_tokens=POSITIONS - 9), 1):
        assert length % 50 or length <= held() <= 1.5 * length + 50
    unread = generator.stream(generator.tokens)
    next(unread)
    list(generator.stream(LONG[:5], max_tokens=2))
    assert held() < 60
    del generator, unread
    assert held() == 0


async def test_memory_returns_when_streams_end_or_are_cancelled(model, held):
    async def visit(index, room):
        async with room:
            stream = Generator(model).stream_async(LONG[: 50 + index], 300 if index % 2 else 4)
            async for _ in stream:
                assert index % 10 or 50 <= held() < 40 * 50 / 2
                if index % 2:  # its next step is then under way
                    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)

    room = asyncio.Semaphore(4)
    visits = [visit(index, room) for index in range(40)]
    ends = await asyncio.gather(*visits, return_exceptions=True)
    assert [type(end) for end in ends] == [type(None), asyncio.CancelledError] * 20
    async with asyncio.timeout(30):
        while held():  # a worker may still be on its way out of the last run
            await asyncio.sleep(0.01)
