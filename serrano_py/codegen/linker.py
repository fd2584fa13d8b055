"""From IR text to machine code in this process.

The engine is MCJIT, since llvmlite calls its ORC JIT experimental. It maps a library's code and
its constants wherever there is room, and aborts the process if an offset between them does not
fit. So kernels use the large code model, in which every address has 64 bits.

llvmlite's own memory manager would keep the two together, but aborts on position-independent x86
code (in releases 0.45 and 0.50). LLVM is under a lock, so one kernel is compiled at a time.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from serrano_py.codegen import cache
from serrano_py.codegen.objects import imports
from serrano_py.codegen.target import Target
from serrano_py.core.caches import compiling
from serrano_py.core.faults import LinkError
from serrano_py.core.host import c_function
from serrano_py.core.version import __version__

#: Kernels are vectorised and unrolled by hand, so they need tidying and nothing more.
_PASSES = ("sroa", "simplify_cfg", "loop_rotate")
_OPTIONS = {"opt": 2, "reloc": "static", "codemodel": "jitdefault"}

_retired: list[Any] = []


class Library:
    """Loaded code, which is unloaded when the last reference to it goes."""

    def __init__(self, source: str, names: Sequence[str], target: Target) -> None:
        code = _cached_code(source, target)
        with compiling():
            _unload_retired()
            # An engine frees code only when it is closed, so each library has its own.
            engine = _new_engine(target)
            weakref.finalize(self, _retired.append, engine).atexit = False
            # MCJIT would leave a call of a missing routine pointing nowhere.
            for name in imports(code):
                if not (address := c_function(name)):
                    raise LinkError(f"its kernel calls {name}, which this process lacks")
                llvm.add_symbol(name, address)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            self.addresses = {name: int(engine.get_function_address(name)) for name in names}
        self.address = self.addresses[names[0]]


def _cached_code(source: str, target: Target) -> bytes:
    versions = __version__, llvmlite.__version__, llvm.llvm_version_info
    key = repr((versions, _PASSES, _OPTIONS, target.triple, target.cpu, target.features)) + source
    if (code := cache.read(key)) is None:
        cache.write(key, code := machine_code(source, target))
    return code


def machine_code(source: str, target: Target, *, assembly: bool = False) -> Any:
    """An object file for `target`, which need not be the host; or the same as text."""
    machine = _machine(target)
    with (
        compiling(),
        llvm.create_context() as context,
        llvm.parse_assembly(source, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as tuning,
            llvm.create_pass_builder(machine, tuning) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            for name in _PASSES:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def _new_engine(target: Target) -> Any:
    """An engine is made with a module, and would run the code generator even on an empty one."""
    empty = llvm.parse_assembly("")
    engine = llvm.create_mcjit_compiler(empty, _new_machine(target))
    engine.remove_module(empty)
    empty.close()
    return engine


def _new_machine(target: Target) -> Any:
    with compiling():
        architecture = _architecture(target.triple)
        return architecture.create_target_machine(target.cpu, target.features, **_OPTIONS)


@functools.cache
def _architecture(triple: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple)


_machine = functools.cache(_new_machine)  # an engine takes its machine over, and cannot share this


def _unload_retired() -> None:
    """Free the code of dead libraries. The collector only lists them: it may not wait for locks."""
    while _retired:
        _retired.pop().close()
