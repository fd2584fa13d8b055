"""Race serrano_py against its peers. Run it on a machine that is otherwise idle."""

import argparse
import platform
from importlib.metadata import version

from serrano_py.jit.target import host
from tests.benchmarks import load, report, service, speed
from tests.benchmarks.runtimes import THREADS
from tests.benchmarks.timing import bandwidth, fma_peak, race


def machine():
    probes = {"flop": fma_peak(), "bytes": bandwidth()}
    times = race({name: probe.call for name, probe in probes.items()})
    flop, nbytes = (probe.amount / times[name] / 1e6 for name, probe in probes.items())
    packages = ", ".join(
        f"{p} {version(p)}" for p in ("onnxruntime", "openvino", "torch", "numpy", "llvmlite")
    )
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
    names = [*speed.CASES, *service.CASES, "load"]
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {' '.join(names)}")
    parser.add_argument("--write", action="store_true", help="update the docs: all, or only load")
    arguments = parser.parse_args()
    if set(arguments.cases) - set(names) or (arguments.write and {*arguments.cases} - {"load"}):
        parser.error("give known cases; --write takes none, or load alone")
    chosen = arguments.cases or names
    print(described := machine(), report.HEAD, sep="\n")
    # The service cases go first: once PyTorch is imported, every garbage collection is slow.
    served = list(results_of(service.CASES, chosen, with_ratios=False))
    if "load" in chosen:
        curves = load.curves()
        print(load.table(curves))
        if arguments.write:
            report.replace_blocks({"load": f"{described}\n\n{load.table(curves)}"})
            load.chart(curves).savefig(report.PAGE.with_name("batching.png"), dpi=110)
    timed = list(results_of(speed.CASES, chosen, with_ratios=True))
    if arguments.write and not arguments.cases:
        report.write(described, timed, served)


if __name__ == "__main__":
    main()
