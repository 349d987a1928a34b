/* call_with_registers(), written from each ABI's list of callee-saved registers, not md.S's. */

#define ARGUMENTS 8
#define REGISTERS 48

.macro PUBLIC name
    .globl \name
    .hidden \name
\name:
.endm

    .text
    .type call_with_registers, %function
PUBLIC call_with_registers
    .cfi_startproc

#if defined(__x86_64__)

#define COUNT 6
#define DWARF_NUMBERS 3, 6, 12, 13, 14, 15

/* Swaps each register with its value in the struct call at %rax. */
.macro EXCHANGE
    .set offset, REGISTERS
    .irp register, %rbx, %rbp, %r12, %r13, %r14, %r15
    mov offset(%rax), %r10
    mov \register, offset(%rax)
    mov %r10, \register
    .set offset, offset + 8
    .endr
.endm

    .cfi_undefined %rip
    push %rdi
    mov %rdi, %rax
    EXCHANGE
    .set offset, ARGUMENTS
    .irp register, %rdi, %rsi, %rdx, %rcx, %r8
    mov offset(%rax), \register
    .set offset, offset + 8
    .endr
    call *(%rax)
PUBLIC call_return_address
    mov %eax, %edx
    pop %rax
    EXCHANGE
    mov %edx, %eax
    ret

#elif defined(__aarch64__)

#define COUNT 19
#define DWARF_NUMBERS 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29

/* Swaps each register with its value in the struct call at x9. */
.macro EXCHANGE
    .set offset, REGISTERS
    .irp n, DWARF_NUMBERS
    ldr x10, [x9, #offset]
    str x\n, [x9, #offset]
    mov x\n, x10
    .set offset, offset + 8
    .endr
    .irp n, 8, 9, 10, 11, 12, 13, 14, 15
    ldr x10, [x9, #offset]
    str d\n, [x9, #offset]
    fmov d\n, x10
    .set offset, offset + 8
    .endr
.endm

    .cfi_undefined x30
    stp x0, x30, [sp, #-16]!
    mov x9, x0
    EXCHANGE
    .irp n, 0, 1, 2, 3, 4
    ldr x\n, [x9, #ARGUMENTS + 8 * \n]
    .endr
    ldr x9, [x9]
    blr x9
PUBLIC call_return_address
    ldp x9, x30, [sp], #16
    EXCHANGE
    ret

#elif defined(__riscv)

#define COUNT 24
#define DWARF_NUMBERS 8, 9, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27

/* Swaps each register with its value in the struct call at t1. */
.macro EXCHANGE
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11
    ld t2, REGISTERS + 8 * \n(t1)
    sd s\n, REGISTERS + 8 * \n(t1)
    mv s\n, t2
    ld t2, REGISTERS + 8 * (12 + \n)(t1)
    fsd fs\n, REGISTERS + 8 * (12 + \n)(t1)
    fmv.d.x fs\n, t2
    .endr
.endm

    .cfi_undefined ra
    addi sp, sp, -16
    sd a0, 0(sp)
    sd ra, 8(sp)
    mv t1, a0
    EXCHANGE
    .irp n, 0, 1, 2, 3, 4
    ld a\n, ARGUMENTS + 8 * \n(t1)
    .endr
    ld t1, 0(t1)
    jalr t1
PUBLIC call_return_address
    ld t1, 0(sp)
    ld ra, 8(sp)
    addi sp, sp, 16
    EXCHANGE
    ret

#endif

    .cfi_endproc
    .size call_with_registers, . - call_with_registers

    .section .rodata
    .p2align 2
PUBLIC register_count
    .long COUNT
PUBLIC integer_register_count
    .long (1f - dwarf_numbers) / 4
PUBLIC dwarf_numbers
    .long DWARF_NUMBERS
1:

    .section .note.GNU-stack, "", %progbits
