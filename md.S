/*
 * The context switch, as md.h declares it, with one section for each architecture.
 *
 * MD_SETJMP pushes the callee-saved registers, and MD_LONGJMP pops them from another stack and
 * returns. They meet inside one function so that each call still has its return, which keeps the
 * CPU's return address stack balanced. A new thread is entered by a call and left by a return for
 * the same reason.
 *
 * Both stacks hold the same frame, so one unwind table describes either side of the switch.
 */

#if defined(__linux__) && defined(__LP64__)
#include <sys/syscall.h>
#endif

/* Arguments of rt_sigprocmask: SIG_SETMASK, and the size of the kernel's mask. */
#define SET_MASK 2
#define MASK_SIZE 8

.macro FUNCTION name
    .text
    .globl \name
    .type \name, %function
    .p2align 5
\name:
    .cfi_startproc
    LANDING_PAD
.endm

.macro END name
    .cfi_endproc
    .size \name, . - \name
.endm

/* Declares to the linker the control-flow protection `features` that this file supports. */
.macro GNU_PROPERTY type, features
    .section .note.gnu.property, "a"
    .p2align 3
    .long 4, 16, 5
    .asciz "GNU"
    .long \type, 4, \features, 0
.endm

#if defined(__x86_64__) && defined(__LP64__)

/* Indirect branch tracking, but no shadow stacks. */
GNU_PROPERTY 0xc0000002, 1

.macro LANDING_PAD
    endbr64
.endm

/* Saves the context in (%rdi). */
.macro MD_SETJMP
    .irp register, %rbp, %rbx, %r12, %r13, %r14, %r15
    push \register
    .cfi_adjust_cfa_offset 8
    .cfi_rel_offset \register, 0
    .endr
    mov %rsp, (%rdi)
.endm

/* Pops the context at %rsp except its return address, and moves the result from %edx to %eax. */
.macro RESTORE_REGISTERS
    .irp register, %r15, %r14, %r13, %r12, %rbx, %rbp
    pop \register
    .cfi_adjust_cfa_offset -8
    .cfi_restore \register
    .endr
    mov %edx, %eax
.endm

.macro MD_LONGJMP
    RESTORE_REGISTERS
    ret
.endm

FUNCTION st__md_switch
    MD_SETJMP
    mov (%rsi), %rsp
    MD_LONGJMP
END st__md_switch

FUNCTION st__md_start
    MD_SETJMP
    mov %rsi, %rsp
    .cfi_remember_state
    .cfi_undefined %rip /* backtraces end here, whether they follow tables or frame pointers */
    xor %ebp, %ebp
    mov %rcx, %rdi
    call *%rdx
    mov (%rax), %rsp
    .cfi_restore_state
    MD_LONGJMP
END st__md_start

FUNCTION st__md_transfer
    MD_SETJMP
    mov (%rsi), %rsp
    RESTORE_REGISTERS
    pop %rcx
    .cfi_adjust_cfa_offset -8
    .cfi_register %rip, %rcx
    notrack jmp *%rcx
END st__md_transfer

FUNCTION st__md_handle_signal
    mov %rsp, %rax
    test %r8, %r8
    cmovz %rsp, %r8
    and $-16, %r8
    mov %r8, %rsp
    .cfi_remember_state
    .cfi_undefined %rip
    .irp register, %rax, %rdi, %rsi, %rdx
    push \register
    .endr
    call *%rcx
    mov %rax, %r8
    mov %rdx, %rsi
    pop %r9
    movq (%rsp), %xmm0
    movq 8(%rsp), %xmm1
    mov 16(%rsp), %rsp
    .cfi_restore_state
    mov $(SET_MASK), %edi
    xor %edx, %edx
    mov $(MASK_SIZE), %r10d
    mov $(SYS_rt_sigprocmask), %eax
    syscall
    movq %xmm1, %rdi
    movq %xmm0, %rsi
    mov %r9, %rdx
    test %r8, %r8
    jz 1f
    jmp *%r8
1:  ret
END st__md_handle_signal

FUNCTION st__md_valgrind
    mov %rdi, %rax
    xor %edx, %edx
    .irp bits, 3, 13, 61, 51
    rol $\bits, %rdi
    .endr
    xchg %rbx, %rbx
    mov %rdx, %rax
    ret
END st__md_valgrind

#elif defined(__aarch64__) && defined(__LP64__)

/* Branch target identification, but no guarded control stacks. */
GNU_PROPERTY 0xc0000000, 1

#define FRAME_SIZE 160

.macro LANDING_PAD
    hint #34 /* bti c */
.endm

/* Applies `operation` to each pair of callee-saved registers and its offset in the frame. */
.macro EACH_PAIR operation
    \operation x29, x30, 0
    \operation x19, x20, 16
    \operation x21, x22, 32
    \operation x23, x24, 48
    \operation x25, x26, 64
    \operation x27, x28, 80
    \operation d8, d9, 96
    \operation d10, d11, 112
    \operation d12, d13, 128
    \operation d14, d15, 144
.endm

.macro SAVE first, second, offset
    stp \first, \second, [sp, #\offset]
    .cfi_rel_offset \first, \offset
    .cfi_rel_offset \second, \offset + 8
.endm

.macro RESTORE first, second, offset
    ldp \first, \second, [sp, #\offset]
    .cfi_restore \first
    .cfi_restore \second
.endm

/* Saves the context in [x0]. */
.macro MD_SETJMP
    sub sp, sp, #FRAME_SIZE
    .cfi_adjust_cfa_offset FRAME_SIZE
    EACH_PAIR SAVE
    mov x10, sp
    str x10, [x0]
.endm

/* Resumes the context at sp, with the result in x2. */
.macro MD_LONGJMP
    EACH_PAIR RESTORE
    add sp, sp, #FRAME_SIZE
    .cfi_adjust_cfa_offset -FRAME_SIZE
    mov x0, x2
    ret
.endm

.macro LOAD_CONTEXT pointer
    ldr x10, [\pointer]
    mov sp, x10
.endm

FUNCTION st__md_switch
    MD_SETJMP
    LOAD_CONTEXT x1
    MD_LONGJMP
END st__md_switch

FUNCTION st__md_start
    MD_SETJMP
    mov sp, x1
    .cfi_remember_state
    .cfi_undefined x30
    mov x29, xzr
    mov x0, x3
    blr x2
    mov x2, x1
    LOAD_CONTEXT x0
    .cfi_restore_state
    MD_LONGJMP
END st__md_start

/* A return address has no landing pad, so BTI requires a return instead of a jump. */
FUNCTION st__md_transfer
    MD_SETJMP
    LOAD_CONTEXT x1
    MD_LONGJMP
END st__md_transfer

FUNCTION st__md_handle_signal
    mov x9, sp
    cmp x4, #0
    csel x4, x9, x4, eq
    sub sp, x4, #48
    .cfi_remember_state
    .cfi_undefined x30
    stp x0, x1, [sp]
    stp x2, x30, [sp, #16]
    str x9, [sp, #32]
    blr x3
    mov x16, x0
    ldp x10, x11, [sp]
    ldp x12, x30, [sp, #16]
    ldr x9, [sp, #32]
    mov sp, x9
    .cfi_restore_state
    mov x0, #SET_MASK
    mov x2, #0
    mov x3, #MASK_SIZE
    mov x8, #SYS_rt_sigprocmask
    svc #0
    mov x0, x10
    mov x1, x11
    mov x2, x12
    cbz x16, 1f
    br x16
1:  ret
END st__md_handle_signal

FUNCTION st__md_valgrind
    mov x4, x0
    mov x3, xzr
    .irp bits, 3, 13, 51, 61
    ror x12, x12, #\bits
    .endr
    orr x10, x10, x10
    mov x0, x3
    ret
END st__md_valgrind

#elif defined(__riscv) && __riscv_xlen == 64 && defined(__riscv_float_abi_double)

#define RETURN_ADDRESS 192
#define FRAME_SIZE 208

.macro LANDING_PAD
.endm

/* Saves the context in 0(a0). */
.macro MD_SETJMP
    addi sp, sp, -FRAME_SIZE
    .cfi_adjust_cfa_offset FRAME_SIZE
    sd ra, RETURN_ADDRESS(sp)
    .cfi_rel_offset ra, RETURN_ADDRESS
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
    sd s\n, 16 * \n(sp)
    fsd fs\n, 16 * \n + 8(sp)
    .cfi_rel_offset s\n, 16 * \n
    .cfi_rel_offset fs\n, 16 * \n + 8
    .endr
    sd sp, 0(a0)
.endm

/* Pops the context at sp, and moves the result from a2 to a0. */
.macro RESTORE_REGISTERS
    ld ra, RETURN_ADDRESS(sp)
    .cfi_restore ra
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
    ld s\n, 16 * \n(sp)
    fld fs\n, 16 * \n + 8(sp)
    .cfi_restore s\n
    .cfi_restore fs\n
    .endr
    addi sp, sp, FRAME_SIZE
    .cfi_adjust_cfa_offset -FRAME_SIZE
    mv a0, a2
.endm

.macro MD_LONGJMP
    RESTORE_REGISTERS
    ret
.endm

FUNCTION st__md_switch
    MD_SETJMP
    ld sp, 0(a1)
    MD_LONGJMP
END st__md_switch

FUNCTION st__md_start
    MD_SETJMP
    mv sp, a1
    .cfi_remember_state
    .cfi_undefined ra
    li s0, 0
    mv a0, a3
    jalr a2
    mv a2, a1
    ld sp, 0(a0)
    .cfi_restore_state
    MD_LONGJMP
END st__md_start

FUNCTION st__md_transfer
    MD_SETJMP
    ld sp, 0(a1)
    RESTORE_REGISTERS
    mv t1, ra /* a jump through ra counts as a return */
    jr t1
END st__md_transfer

FUNCTION st__md_handle_signal
    mv t1, sp
    bnez a4, 1f
    mv a4, sp
1:  addi sp, a4, -48
    .cfi_remember_state
    .cfi_undefined ra
    sd a0, 0(sp)
    sd a1, 8(sp)
    sd a2, 16(sp)
    sd ra, 24(sp)
    sd t1, 32(sp)
    jalr a3
    mv t1, a0
    ld t3, 0(sp)
    ld t4, 8(sp)
    ld t5, 16(sp)
    ld ra, 24(sp)
    ld sp, 32(sp)
    .cfi_restore_state
    li a0, SET_MASK
    li a2, 0
    li a3, MASK_SIZE
    li a7, SYS_rt_sigprocmask
    ecall
    mv a0, t3
    mv a1, t4
    mv a2, t5
    beqz t1, 2f
    jr t1
2:  ret
END st__md_handle_signal

FUNCTION st__md_valgrind
    mv a4, a0
    li a3, 0
    .option push
    .option norvc
    .irp bits, 3, 13, 51, 61
    srli zero, zero, \bits
    .endr
    or a0, a0, a0
    .option pop
    mv a0, a3
    ret
END st__md_valgrind

#else
#error "libst runs on x86-64, aarch64 and riscv64 (lp64d) only; md.S has no switch for this CPU"
#endif

    .section .note.GNU-stack, "", %progbits
