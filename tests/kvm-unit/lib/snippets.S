/* SPDX-License-Identifier: GPL-2.0 */
#include "layout.h"
#include "oracle.inc"

#define CR0_PG		0x80000000
#define CR4_PSE_PAE	0x30
#define EFER_LME	0x100

	.globl	gate_entry, interrupt_entry, sysenter_entry, user_compat_code
	.globl	user_switch_and_leak, user_switch_and_leak_end

	.text
gate_entry:
	mov	%rsp, %rax
	lretq

interrupt_entry:
	mov	%rsp, %rax
	iretq

sysenter_entry:
	inc	%eax
	sti
	sysexitq

/* Switches between four-level paging and 32-bit paging, in either direction. */
.macro toggle_paging_mode cr3
	mov	%cr0, %eax
	xor	$CR0_PG, %eax
	mov	%eax, %cr0
	mov	%cr4, %eax
	xor	$CR4_PSE_PAE, %eax
	mov	%eax, %cr4
	mov	\cr3, %cr3
	mov	$MSR_EFER, %ecx
	rdmsr
	xor	$EFER_LME, %eax
	wrmsr
	mov	%cr0, %eax
	xor	$CR0_PG, %eax
	mov	%eax, %cr0
.endm

	/* Aligned so that the function does not cross a page boundary */
	.balign	256
	.globl	run_with_32_bit_paging
run_with_32_bit_paging:
	mov	%rsp, %r8
	mov	%cr3, %rsi
	push	$KERNEL32_CS
	push	$1f - KERNEL_MAP
	lretq
	.code32
1:	toggle_paging_mode %edi
	toggle_paging_mode %esi
	ljmp	$KERNEL_CS, $2f - KERNEL_MAP
	.code64
2:	mov	%r8, %rsp
	ret

	.section .user.text, "ax"
user_switch_and_leak:
	xor	%eax, %eax
	xor	%ecx, %ecx
	vmfunc
	oracle_call ORACLE_OP_READ
	ret
user_switch_and_leak_end:

	.code32
user_compat_code:
	int	$0x80
	int	$0x80
	ud2

	.section .note.GNU-stack, "", @progbits
