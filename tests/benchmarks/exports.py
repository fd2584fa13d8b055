"""Exports of the models that the hub has no ONNX file for."""

import functools
import os
import subprocess
import sys
import tempfile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch
import transformers
from onnxruntime.transformers.optimizer import optimize_model

from tests.benchmarks.models import DISTILBERT, PAST, SMOLLM2, TRANSFORMERS, path_of

TEXT = {0: "batch", 1: "length"}


class Positional(torch.nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function
        self.eval()

    def forward(self, *inputs):
        return self.function(self.network, *inputs)


def sample(length, total):
    """With some padding, or the exporter would leave the mask out."""
    return torch.full((2, length), 1000), (
        torch.arange(total) < torch.tensor([[total], [3]])
    ).long()


def question_answering(attention="eager"):
    kind = transformers.AutoModelForQuestionAnswering
    return kind.from_pretrained(DISTILBERT, attn_implementation=attention).eval()


def distilbert(path, dynamo=False):
    module = Positional(question_answering(), lambda net, *text: tuple(net(*text).values()))
    inputs, outputs = ["input_ids", "attention_mask"], ["start_logits", "end_logits"]
    if dynamo:
        axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
        options = {"dynamic_shapes": [(axes, axes)]}
    else:
        options = {"dynamic_axes": dict.fromkeys(inputs + outputs, TEXT), "opset_version": 14}
    torch.onnx.export(
        module,
        sample(7, 7),
        path,
        input_names=inputs,
        output_names=outputs,
        dynamo=dynamo,
        **options,
    )


def gpt2(path):
    def step(network, ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        positions = (mask.cumsum(1) - 1)[:, past[0].shape[2] :]
        result = network(ids, past_key_values=cache, attention_mask=mask, position_ids=positions)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))

    kind = transformers.AutoModelForCausalLM
    network = kind.from_pretrained("openai-community/gpt2", attn_implementation="eager")
    present = [name.replace("past", "present") for name in PAST]
    axes = {"input_ids": TEXT, "logits": TEXT, "attention_mask": {0: "batch", 1: "total"}}
    axes |= dict.fromkeys(PAST, {0: "batch", 2: "past"})  # noqa: RUF024
    axes |= dict.fromkeys(present, {0: "batch", 2: "total"})  # noqa: RUF024
    torch.onnx.export(
        Positional(network, step),
        (*sample(2, 7), *(torch.zeros(2, 12, 5, 64) for _ in PAST)),
        path,
        input_names=["input_ids", "attention_mask", *PAST],
        output_names=["logits", *present],
        dynamic_axes=axes,
        opset_version=17,
        dynamo=False,
    )


def resnet50(path):
    network = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    torch.onnx.export(
        Positional(network, lambda net, pixels: net(pixels).logits),
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_axes={name: {0: "batch"} for name in ("pixels", "logits")},
        opset_version=17,
        dynamo=False,
    )


def smollm2_int4(path, *extra_options):
    """By ONNX Runtime GenAI's builder, which writes GenAI's settings beside it."""
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    options = ["-m", SMOLLM2, "-o", path.parent, "-p", "int4", "-e", "cpu"]
    with tempfile.TemporaryDirectory() as cache:
        command = [
            *builder,
            *options,
            "-c",
            cache,
            "--extra_options",
            "hf_token=false",
            *extra_options,
        ]
        subprocess.run(command, check=True)


def fused(name, path):
    """After ONNX Runtime's transformer optimizer, which fuses more than a session does."""
    optimize_model(str(path_of(name)), *TRANSFORMERS[name]).save_model_to_file(str(path))


EXPORTS = {
    "distilbert": distilbert,
    "distilbert-dynamo": lambda path: distilbert(path, dynamo=True),
    "gpt2": gpt2,
    "resnet50": resnet50,
    "smollm2-int4": smollm2_int4,
    "smollm2-int4-pruned": lambda path: smollm2_int4(path, "prune_lm_head=true"),
    **{f"{name}-fused": functools.partial(fused, name) for name in TRANSFORMERS},
}
