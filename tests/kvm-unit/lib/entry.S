/* SPDX-License-Identifier: GPL-2.0 */
/* Kernel entry and exit code, modelled on Linux's. */
#include "layout.h"

/* Offsets in struct frame */
#define FRAME_CS	(18 * 8)
#define FRAME_SIZE	(22 * 8)

.macro push_registers
	.irp reg, rdi, rsi, rdx, rcx, rax, r8, r9, r10, r11, rbx, rbp, r12, r13, r14, r15
	push	%\reg
	.endr
.endm

.macro pop_registers
	.irp reg, r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi
	pop	%\reg
	.endr
.endm

.macro call_handler
	mov	%rsp, %rdi
	call	dispatch_event
.endm

	.text
	.balign	PAGE_SIZE
	.globl	syscall_entry
syscall_entry:
	swapgs
	mov	%rsp, %gs:CPU_USER_RSP
	mov	%gs:CPU_STACK_TOP, %rsp
	push	$USER_DS
	push	%gs:CPU_USER_RSP
	push	%r11
	push	$USER_CS
	push	%rcx
	push	$0
	push	$SYSCALL_VECTOR
	push_registers
	call_handler
	/* SYSRET with TF would trap before the next instruction. */
	testl	$0x100, FRAME_CS + 8(%rsp)
	jnz	return_to_user
	cmpq	$USER32_CS, FRAME_CS(%rsp)
	pop_registers
	mov	5 * 8(%rsp), %rsp
	je	sysretl_site
	.globl	sysret_site
sysret_site:
	swapgs
	sysretq
	int3

	.globl	sysretl_site
sysretl_site:
	swapgs
	sysretl
	.fill	2, 1, 0xcc

/* Shares its page with the exit sites, for tests that rewrite kernel text. */
	.globl	patchable_function
patchable_function:
	mov	$1, %eax
	ret

	.globl	return_after_swapgs
return_after_swapgs:
	mov	%gs:CPU_STACK_TOP, %rsp
	sub	$FRAME_SIZE, %rsp
	pop_registers
	mov	5 * 8(%rsp), %rsp
	swapgs
	jmp	sysret_site + 3

	.balign	VECTOR_ENTRY_SIZE
	.globl	vector_entries
vector_entries:
	vector = 0
	.rept	256
	.balign	VECTOR_ENTRY_SIZE, 0xcc
	.if	vector != 8 && (vector < 10 || vector > 14) && vector != 17
	push	$0
	.endif
	push	$vector
	.if	vector == 1 || vector == 2 || (vector >= 11 && vector <= 13)
	jmp	paranoid_entry
	.else
	jmp	event_entry
	.endif
	vector = vector + 1
	.endr

event_entry:
	push_registers
	testb	$3, FRAME_CS(%rsp)
	jz	1f
	swapgs
1:	call_handler
	testb	$3, FRAME_CS(%rsp)
	jz	restore_and_iret
return_to_user:
	swapgs
restore_and_iret:
	pop_registers
	add	$16, %rsp
	.globl	iret_site
iret_site:
	iretq
	.fill	2, 1, 0xcc
	.balign	16, 0xcc

/* These events can occur in kernel mode while the user GS base is loaded. */
paranoid_entry:
	push_registers
	mov	$MSR_GS_BASE, %ecx
	rdmsr
	mov	%edx, %ebx
	test	%ebx, %ebx
	js	1f
	swapgs
1:	call_handler
	test	%ebx, %ebx
	js	restore_and_iret
	jmp	return_to_user

/* void enter_user(struct frame *frame, u64 *saved_rsp) */
	.globl	enter_user
enter_user:
	push_registers
	mov	%rsp, (%rsi)
	mov	%rdi, %rsp
	jmp	return_to_user

/* void resume_kernel(u64 saved_rsp): makes enter_user() return. */
	.globl	resume_kernel
resume_kernel:
	mov	%rdi, %rsp
	pop_registers
	ret

	.section .user.text, "ax"
	.globl	user_start
user_start:
	call	*%rax
	mov	%rax, %rsi
	mov	$exit_user, %rdi
	syscall

	.section .note.GNU-stack, "", @progbits
