"""Race serrano_py against its peers. Run it on a machine that is otherwise idle."""

import argparse
import platform
from importlib.metadata import version

from serrano_py.jit.target import host
from tests.benchmarks import generation, load, report, service, speed, stream_memory
from tests.benchmarks.runtimes import THREADS
from tests.benchmarks.timing import bandwidth, fma_peak, race


def under_load(write):
    curves = load.curves()
    if write:
        load.chart(curves).savefig(report.PAGE.with_name("batching.png"), dpi=110)
    return load.table(curves)


#: The cases with a table of their own, which can be rewritten alone. Each is told whether it is.
TABLES = {
    "load": under_load,
    "genai": lambda _: generation.table(),
    "stream_memory": lambda _: stream_memory.table(),
}


def machine():
    probes = {"flop": fma_peak(), "bytes": bandwidth()}
    times = race({name: probe.call for name, probe in probes.items()})
    flop, nbytes = (probe.amount / times[name] / 1e6 for name, probe in probes.items())
    names = "onnxruntime", "onnxruntime-genai", "openvino", "torch", "numpy", "llvmlite"
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"{THREADS} CPUs (`{host().cpu}`, {8 * host().vector_bytes}-bit vectors)"
        f" with an FMA peak of {flop:.0f} GFLOP/s and a bandwidth of {nbytes:.0f} GB/s;\n"
        f"{platform.system()}, Python {platform.python_version()}, {packages}."
    )


def results_of(cases, chosen, with_ratios):
    for name in filter(cases.__contains__, chosen):
        for result in cases[name]():
            print(report.row(result, with_ratios), flush=True)
            yield result


def main():
    names = [*speed.CASES, *service.CASES, *TABLES]
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {' '.join(names)}")
    parser.add_argument("--write", action="store_true", help="update the docs")
    arguments = parser.parse_args()
    if set(arguments.cases) - set(TABLES if arguments.write else names):
        parser.error(f"give known cases; --write takes none, or any of: {' '.join(TABLES)}")
    chosen = arguments.cases or names
    print(described := machine(), report.HEAD, sep="\n")
    # The service cases go first: once PyTorch is imported, every garbage collection is slow.
    served = list(results_of(service.CASES, chosen, with_ratios=False))
    for name in filter(TABLES.__contains__, chosen):
        print(table := TABLES[name](arguments.write), flush=True)
        if arguments.write:
            report.replace_blocks({name: f"{described}\n\n{table}"})
    timed = list(results_of(speed.CASES, chosen, with_ratios=True))
    if arguments.write and not arguments.cases:
        report.write(described, timed, served)


if __name__ == "__main__":
    main()
