"""The native back end: primitive ops become fused kernels, compiled through LLVM and run in one call."""
