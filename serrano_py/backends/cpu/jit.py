"""From IR text to machine code in this process."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from serrano_py.backends.cpu.target import Target
from serrano_py.core.caches import compiling

_retired: list[tuple[Any, Any]] = []


class UnresolvedError(Exception):
    """The code calls a routine that this process lacks, as float16 does on some processors."""


class Library:
    """Loaded code, which is unloaded when the last reference to it goes."""

    def __init__(self, source: str, names: Sequence[str], target: Target) -> None:
        with compiling():
            _unload_retired()
            builder = llvm.JITLibraryBuilder().add_object_img(machine_code(source, target))
            for name in names:
                builder.export_symbol(name)
            # A JIT keeps some memory for every library that it has ever held, so each has its own.
            jit = llvm.create_lljit_compiler(_machine(target), suppress_errors=True)
            try:
                tracker = builder.add_current_process().link(jit, "kernel")
            except RuntimeError as error:
                jit.close()
                raise UnresolvedError(str(error)) from None
        self.addresses: dict[str, int] = {name: tracker[name] for name in names}
        self.address = self.addresses[names[0]]
        weakref.finalize(self, _retired.append, (tracker, jit)).atexit = False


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
        # Kernels are vectorised and unrolled by hand, so they need tidying and nothing more.
        with (
            llvm.create_pipeline_tuning_options(speed_level=1) as tuning,
            llvm.create_pass_builder(machine, tuning) as builder,
            llvm.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
            passes.run(module, builder)
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


@functools.cache
def _machine(target: Target) -> Any:
    with compiling():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
        )


def _unload_retired() -> None:
    """Free the code of dead libraries. The collector only lists them: it may not wait for locks."""
    while _retired:
        for resource in _retired.pop():
            resource.close()
