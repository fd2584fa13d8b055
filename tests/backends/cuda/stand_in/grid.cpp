// Runs a kernel's threads on the host, one at a time. Those that meet at barriers are fibers.

#include <ucontext.h>

struct Index { unsigned x; };
Index threadIdx, blockIdx;

namespace {
constexpr unsigned MOST_THREADS = 1024, STACK = 1 << 15;
ucontext_t home, fibers[MOST_THREADS];
char stacks[MOST_THREADS][STACK];
unsigned ended;
void (*kernel)(void**);
void** arguments;

void live() {
    kernel(arguments);
    ++ended;
}
}

extern "C" void __syncthreads() { swapcontext(&fibers[threadIdx.x], &home); }

// Returns 1 if some threads of a block have ended while others wait at a barrier. The blocks and
// the threads go backwards, so that nothing can count on the natural order.
extern "C" int run_grid(
    void (*code)(void**), void** given, unsigned blocks, unsigned threads, int has_barriers
) {
    kernel = code, arguments = given;
    for (blockIdx.x = blocks; blockIdx.x--;) {
        for (threadIdx.x = threads; threadIdx.x--;) {
            if (!has_barriers) {
                kernel(arguments);
                continue;
            }
            ucontext_t* fiber = &fibers[threadIdx.x];
            getcontext(fiber);
            fiber->uc_stack.ss_sp = stacks[threadIdx.x], fiber->uc_stack.ss_size = STACK;
            fiber->uc_link = &home;
            makecontext(fiber, live, 0);
        }
        for (ended = 0; has_barriers && !ended;) {
            for (threadIdx.x = threads; threadIdx.x--;) swapcontext(&home, &fibers[threadIdx.x]);
        }
        if (has_barriers && ended != threads) return 1;
    }
    return 0;
}
