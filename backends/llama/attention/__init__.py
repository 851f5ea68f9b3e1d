"""Our own kernel for flash attention on the CPU. Without it, ggml's serves."""
