/*
 * The floating-point control registers (rounding mode and exception masks), which are per thread.
 * The scheduler saves them, not md.S: the read has a high latency, so a wait starts it early.
 */
#ifndef ST_FP_CONTROL_H
#define ST_FP_CONTROL_H

#include <stdint.h>

struct st__fp_control {
    uint32_t word; /* MXCSR, FPCR or frm */
    uint16_t x87;  /* the x87 control word; 0 on other architectures */
};

#if defined(__x86_64__)

#define ST__FP_CONTROL_BITS 0xffc0U /* the other MXCSR bits are sticky status flags */

static inline void st__md_save_fp(struct st__fp_control *control)
{
    __asm__ volatile("stmxcsr %0; fnstcw %1" : "=m"(control->word), "=m"(control->x87));
}

static inline void st__md_load_fp(const struct st__fp_control *control)
{
    __asm__ volatile("ldmxcsr %0; fldcw %1" : : "m"(control->word), "m"(control->x87));
}

#else

#define ST__FP_CONTROL_BITS UINT32_MAX

#if defined(__aarch64__)
#define ST__READ_FP "mrs %0, fpcr"
#define ST__WRITE_FP "msr fpcr, %0"
#else
#define ST__READ_FP "frrm %0"
#define ST__WRITE_FP "fsrm %0"
#endif

static inline void st__md_save_fp(struct st__fp_control *control)
{
    uint64_t word;

    __asm__ volatile(ST__READ_FP : "=r"(word));
    *control = (struct st__fp_control){(uint32_t)word, 0};
}

static inline void st__md_load_fp(const struct st__fp_control *control)
{
    __asm__ volatile(ST__WRITE_FP : : "r"((uint64_t)control->word));
}

#endif

/* Loading new values stalls the pipeline, so a caller that has the current ones compares first. */
static inline bool st__md_is_same_fp(const struct st__fp_control *a, const struct st__fp_control *b)
{
    return a->x87 == b->x87 && !((a->word ^ b->word) & ST__FP_CONTROL_BITS);
}

#endif
