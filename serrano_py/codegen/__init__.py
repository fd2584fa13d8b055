"""Native code in this process: a builder of LLVM IR, a linker, and the processor it is for."""
