// Runs a grid of CUDA threads, each as a fiber that gives way at a barrier.
#include <ucontext.h>

#include <vector>

#include "cuda.h"

Index threadIdx, blockIdx, gridDim;

namespace {
struct Fiber {
    ucontext_t context;
    bool finished;
    char stack[1 << 15];
};

ucontext_t scheduler;
std::vector<Fiber> fibers;
void (*kernel)(const void*);
const void* argument;

void run_fiber() {
    kernel(argument);
    fibers[threadIdx.x].finished = true;
}

unsigned in_order(unsigned i, unsigned count, bool reverse) { return reverse ? count - 1 - i : i; }

// False if some threads finish while others wait at a barrier.
bool run_block(unsigned threads, bool reverse) {
    fibers.resize(threads);
    for (Fiber& fiber : fibers) {
        getcontext(&fiber.context);
        fiber.context.uc_stack.ss_sp = fiber.stack;
        fiber.context.uc_stack.ss_size = sizeof fiber.stack;
        fiber.context.uc_link = &scheduler;
        fiber.finished = false;
        makecontext(&fiber.context, run_fiber, 0);
    }
    unsigned finished = 0;
    while (finished == 0) {
        for (unsigned i = 0; i < threads; i++) {
            threadIdx.x = in_order(i, threads, reverse);
            swapcontext(&scheduler, &fibers[threadIdx.x].context);
            finished += fibers[threadIdx.x].finished;
        }
    }
    return finished == threads;
}
}  // namespace

void __syncthreads() { swapcontext(&fibers[threadIdx.x].context, &scheduler); }

extern "C" bool run_grid(void (*entry)(const void*), const void* given, unsigned blocks,
                         unsigned threads, bool reverse, bool has_barriers) {
    kernel = entry;
    argument = given;
    gridDim.x = blocks;
    for (unsigned b = 0; b < blocks; b++) {
        blockIdx.x = in_order(b, blocks, reverse);
        if (has_barriers) {
            if (!run_block(threads, reverse)) return false;
            continue;
        }
        for (unsigned i = 0; i < threads; i++) {
            threadIdx.x = in_order(i, threads, reverse);
            kernel(argument);
        }
    }
    return true;
}
