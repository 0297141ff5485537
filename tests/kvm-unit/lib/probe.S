/* SPDX-License-Identifier: GPL-2.0 */
/* User code that enters the kernel once, with a known value in each register. */
#include "layout.h"
#include "oracle.inc"

#define ALL_REGISTERS	r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi

.macro probe name, instruction:vararg
	.globl	probe_\name
probe_\name\():
	mov	%rsp, probe_rsp
	.set	offset, 0
	.irp	reg, ALL_REGISTERS
	mov	probe_before + offset, %\reg
	.set	offset, offset + 8
	.endr
	mov	probe_action, %rdi
	mov	probe_steps, %rsi
	oracle_call ORACLE_OP_ARM
	.set	offset, 10 * 8
	.irp	reg, rax, rcx, rdx, rsi, rdi
	mov	probe_before + offset, %\reg
	.set	offset, offset + 8
	.endr
	stc
	\instruction
	jmp	probe_end
.endm

/* SYSENTER saves no state, so its entry builds the frame from probe_rsp and probe_end. */
	.text
	.globl	probe_sysenter_entry
probe_sysenter_entry:
	push	$USER_DS
	push	probe_rsp
	pushf
	orl	$0x200, (%rsp)		/* IF */
	push	$USER_CS
	push	$probe_end
	jmp	vector_entries + SYSENTER_VECTOR * VECTOR_ENTRY_SIZE

/* Returns as Linux before 4.2 does. SYSEXIT takes RIP from RDX, and RSP from RCX. */
	.globl	probe_sysexit_entry
probe_sysexit_entry:
	swapgs
	incq	probe_entries
	mov	$resume_after_sysexit, %edx
	mov	probe_rsp, %rcx
	swapgs
	sti
	sysexitl

	.section .user.text, "ax"
	probe	syscall, syscall
	probe	sysretl, jmp return_as_32_bit_code
	probe	sysenter, sysenter
	probe	int80, int $0x80
	probe	int3, int3
	probe	ud2, ud2
	probe	page_fault, .byte 0x8a, 0x00	/* mov (%rax), %al */
	probe	interrupt, call wait_for_interrupt

return_as_32_bit_code:
	syscall
	.code32
	ljmp	$USER_CS, $probe_end
	.code64

resume_after_sysexit:
	.code32
	ljmp	$USER_CS, $1f
	.code64
1:	mov	probe_before + 11 * 8, %rcx
	mov	probe_before + 12 * 8, %rdx
	jmp	probe_end

wait_for_interrupt:
	pushf
1:	cmpq	$0, probe_entries
	je	1b
	popf
	ret

	.globl	probe_end
probe_end:
	.set	offset, 0
	.irp	reg, ALL_REGISTERS
	mov	%\reg, probe_after + offset
	.set	offset, offset + 8
	.endr
	/* Returns whether the carry flag and the stack pointer were preserved. */
	setc	%al
	cmp	probe_rsp, %rsp
	sete	%cl
	and	%cl, %al
	movzbl	%al, %eax
	ret

	.section .user.data, "aw"
probe_rsp:
	.quad	0

	.section .note.GNU-stack, "", @progbits
