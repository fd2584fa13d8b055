"""The CPU back end: kernels written as LLVM IR, at the width of the host's vectors."""
