/* Runs a function on a borrowed stack, as the calling thread. */
#ifndef TEST_BORROWED_STACK_H
#define TEST_BORROWED_STACK_H

#ifdef __cplusplus
extern "C" {
#endif

/* Keeps a function in backtraces under its own name. End its body with PREVENT_TAIL_CALL. */
#ifdef __clang__
#define KEEP_FRAME [[gnu::noinline]]
#else
#define KEEP_FRAME [[gnu::noipa]]
#endif
#define PREVENT_TAIL_CALL __asm__ volatile("")

void *call_on_borrowed_stack(void *(*start)(void *arg), void *arg);

#ifdef __cplusplus
}
#endif

#endif
