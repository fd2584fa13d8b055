"""Race serrano_py against its peers. Run it on a machine that is otherwise idle."""

import argparse
import platform
from importlib.metadata import version

from serrano_py.codegen.target import host
from tests.benchmarks import (
    functions,
    generation,
    load,
    precision,
    report,
    service,
    speed,
    stream_memory,
    trees,
    wide,
)
from tests.benchmarks.runtimes import THREADS
from tests.benchmarks.timing import bandwidth, fma_peak, race


def in_a_service(_):
    results = (result for case in service.CASES.values() for result in case())
    return "\n".join([report.SERVICE_HEAD, *(report.row(x, with_ratios=False) for x in results)])


def under_load(write):
    curves = load.curves()
    if write:
        load.chart(curves).savefig(report.PAGE.with_name("batching.png"), dpi=110)
    return load.table(curves)


def speeds(write):
    results = [result for case in speed.CASES.values() for result in case()]
    if write:
        chart = report.chart([result for result in results if result.floor])
        chart.savefig(report.PAGE.with_suffix(".png"), dpi=110)
    return "\n".join([report.HEAD, *map(report.row, results)])


def everyday_operations(write):
    families = wide.families()
    print(wide.table(families), end="\n\n")
    if write:
        wide.chart(families).savefig(report.PAGE.with_name(wide.PICTURE), dpi=110)
    return wide.summary(families)


#: The page's tables. Each is told whether it is being rewritten, and so should redraw its chart.
#: Those that import PyTorch go last: from then on, every garbage collection is slow.
TABLES = {
    "service": in_a_service,
    "load": under_load,
    "genai": lambda _: generation.table(),
    "stream_memory": lambda _: stream_memory.table(),
    "trees": lambda _: trees.table(),
    "precision": lambda _: precision.table(),
    "speed": speeds,
    "wide": everyday_operations,
    "functions": lambda _: functions.table(),
}
#: The peers whose versions stand above a table.
PEERS = dict.fromkeys(TABLES, ("onnxruntime", "onnxruntime-genai", "openvino", "torch", "numpy"))
PEERS |= {"wide": ("numpy", "torch", "jax"), "functions": ("numpy", "jax")}
PEERS |= {"trees": ("onnxruntime", "xgboost-cpu"), "precision": ()}
#: The parts of two of the tables, which can be run alone.
CASES = service.CASES | speed.CASES


def machine():
    probes = {"flop": fma_peak(), "bytes": bandwidth()}
    times = race({name: probe.call for name, probe in probes.items()})
    flop, nbytes = (probe.amount / times[name] / 1e6 for name, probe in probes.items())
    return (
        f"{THREADS} CPUs (`{host().cpu}`, {8 * host().vector_bytes}-bit vectors)"
        f" with an FMA peak of {flop:.0f} GFLOP/s and a bandwidth of {nbytes:.0f} GB/s"
    )


def software(peers):
    packages = ", ".join(f"{name} {version(name)}" for name in (*peers, "llvmlite"))
    return f"{platform.system()}, Python {platform.python_version()}, {packages}"


def main():
    names = [*TABLES, *CASES]
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {' '.join(names)}")
    parser.add_argument("--write", action="store_true", help="update the docs")
    arguments = parser.parse_args()
    if set(arguments.cases) - set(TABLES if arguments.write else names):
        parser.error(f"give known cases; --write takes none, or any of: {' '.join(TABLES)}")
    chosen = arguments.cases or TABLES
    print(hardware := machine())
    for name in filter(chosen.__contains__, TABLES):
        print(versions := software(PEERS[name]))
        print(table := TABLES[name](arguments.write), flush=True)
        if arguments.write:
            report.replace_block(name, f"{hardware};\n{versions}.\n\n{table}")
    for name in filter(chosen.__contains__, CASES):
        for result in CASES[name]():
            print(report.row(result, with_ratios=name in speed.CASES), flush=True)


if __name__ == "__main__":
    main()
