// Preloaded into a worker, this breaks llama.cpp's CPU kernels as a bad compiler would.
// The file `fault` beside it holds: SIGNAL MIN_TOKENS THREAD ONLY_EXTRA AFTER_CALLS.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

// The leading fields of ggml_compute_params and ggml_tensor.
struct params { int ith; };
struct tensor { int type; void *buffer; int64_t ne[4]; size_t nb[4]; int op; };
typedef bool (*forward)(struct params *, struct tensor *);

static int number, min_tokens, thread, only_extra, after_calls;

__attribute__((constructor)) static void read_fault(void) {
    FILE *file = fopen(FAULT_FILE, "r");
    if (file) {
        if (fscanf(file, "%d %d %d %d %d", &number, &min_tokens, &thread, &only_extra, &after_calls) != 5) number = 0;
        fclose(file);
    }
}

// ggml offers each operation to this function, which takes those whose weights are in an extra buffer.
bool ggml_cpu_extra_compute_forward(struct params *params, struct tensor *op) {
    static forward real;
    static const char *(*op_name)(int);
    if (!real) {
        Dl_info caller;
        dladdr(__builtin_return_address(0), &caller);
        void *library = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
        op_name = dlsym(library, "ggml_op_name");
        real = (forward)dlsym(library, __func__);
    }
    bool is_extra = real(params, op);
    // Our attention kernel is reached through the same function.
    if (!strcmp(op_name(op->op), "FLASH_ATTN_EXT")) return is_extra;
    if (number && (is_extra || !only_extra) && op->ne[1] >= min_tokens && params->ith == thread && after_calls-- <= 0) {
        if (number == SIGSEGV) *(volatile int *)8 = 0;
#if defined(__aarch64__)
        __asm__ volatile("udf #0");
#else
        __builtin_trap();
#endif
    }
    return is_extra;
}
