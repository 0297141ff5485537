/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The stub templates.  They are data to the host: stubs.c copies them into pages that
 * the guest executes, with interrupts disabled.
 *
 * VMFUNC takes EAX and ECX, so each stub first saves RAX and RCX, RAX with its first
 * store.  Every process can read every entry area, so the stub then clears what it
 * saved there.  The labels give the offsets in struct epti_stub, from which
 * epti_recover_regs() recovers the guest's registers at any instruction.
 */
#include "stubs.h"

/* The D/B flag in the result of LAR. */
#define DESCRIPTOR_32BIT	(1 << 22)

.macro LABEL name
	.globl epti_\name
epti_\name:
.endm

/* Marks the operand that ends @back bytes before the next instruction. */
.macro PATCH kind, back=0
.Lpatch\@:
	.subsection 1
	.short .Lpatch\@ - \back - epti_templates, \kind
	.subsection 0
.endm

/* Unlike XOR, these preserve RFLAGS, which SYSENTER has not saved. */
.macro SWITCH_VIEW index
	movl	$0, %eax
	movl	$\index, %ecx
	vmfunc
.endm

.macro PUSH_FROM base, size
	.set offset, \size
	.rept \size / 8
	.set offset, offset - 8
	pushq	offset(\base)
	.endr
.endm

.macro JUMP_TO_TARGET
	{disp32} jmp 1f
1:
	PATCH	EPTI_PATCH_TARGET
.endm

/* The CPU has pushed @size bytes below the entry area.  Move them to the RSP0 stack. */
.macro INTERRUPT_ENTRY name, size
LABEL \name
	movq	%rax, \size + EPTI_AREA_RAX(%rsp)
	movq	%rcx, \size + EPTI_AREA_RCX(%rsp)
LABEL \name\()_saved
	xorl	%eax, %eax
	xorl	%ecx, %ecx		/* EPTI_EPTP_KERNEL */
	vmfunc
	movq	\size + EPTI_AREA_RSP0(%rsp), %rax
	movq	(%rax), %rax
	andq	$-16, %rax
	subq	$\size, %rax
	.set offset, 0
	.rept \size / 8
	popq	offset(%rax)
	.set offset, offset + 8
	.endr
	movq	%rax, EPTI_AREA_RSP(%rsp)
LABEL \name\()_moved
	.rept \size / 8
	movq	%rcx, -offset(%rsp)
	.set offset, offset - 8
	.endr
	movq	EPTI_AREA_RAX(%rsp), %rax
	movq	EPTI_AREA_RCX(%rsp), %rcx
LABEL \name\()_restored
	movq	$0, EPTI_AREA_RAX(%rsp)
	movq	$0, EPTI_AREA_RCX(%rsp)
	movq	EPTI_AREA_RSP(%rsp), %rsp
	JUMP_TO_TARGET
LABEL \name\()_end
.endm

	.section .rodata.epti, "a"
	.subsection 1
	.balign 2
LABEL patch_points
	.subsection 0
LABEL templates

/*
 * Each vCPU has its own SYSCALL stub.  The stub has no stack or free register, so it uses
 * the entry area's alias.
 */
LABEL syscall
	movq	%rax, EPTI_AREA_CALL_RAX(%rip)
	PATCH	EPTI_PATCH_AREA_ALIAS
	movq	%rcx, EPTI_AREA_CALL_OTHER(%rip)
	PATCH	EPTI_PATCH_AREA_ALIAS
LABEL syscall_saved
LABEL syscall_moved
	SWITCH_VIEW EPTI_EPTP_KERNEL
	movq	EPTI_AREA_CALL_RAX(%rip), %rax
	PATCH	EPTI_PATCH_AREA_ALIAS
	movq	EPTI_AREA_CALL_OTHER(%rip), %rcx
	PATCH	EPTI_PATCH_AREA_ALIAS
LABEL syscall_restored
	/* RIP is past the immediate, which follows the displacement. */
	movq	$0, EPTI_AREA_CALL_RAX - 4(%rip)
	PATCH	EPTI_PATCH_AREA_ALIAS, 4
	movq	$0, EPTI_AREA_CALL_OTHER - 4(%rip)
	PATCH	EPTI_PATCH_AREA_ALIAS, 4
	JUMP_TO_TARGET
LABEL syscall_end

	INTERRUPT_ENTRY interrupt, EPTI_IRET_FRAME_SIZE
	INTERRUPT_ENTRY fault, (EPTI_IRET_FRAME_SIZE + 8)

/*
 * Exit stubs are shared by all vCPUs.  Each entry area is at the same offset from its
 * vCPU's kernel GS base, so the stubs address it through GS.
 *
 * Only RAX can access a 64-bit offset without a base register.  The base register is
 * restored last, so its saved copy cannot be cleared.  R11 is the base, because it
 * holds only the flags.
 */
LABEL sysret
	movabsq	%rax, %gs:EPTI_AREA_CALL_RAX
	PATCH	EPTI_PATCH_AREA
	movq	%r11, %rax
	movabsq	%rax, %gs:EPTI_AREA_CALL_OTHER
	PATCH	EPTI_PATCH_AREA
	movq	%rcx, %r11
LABEL sysret_saved
	SWITCH_VIEW EPTI_EPTP_USER
	movq	%r11, %rcx
LABEL sysret_moved
	movabsq	$0, %r11
	PATCH	EPTI_PATCH_AREA
	movq	%gs:EPTI_AREA_CALL_RAX(%r11), %rax
LABEL sysret_restored
	movq	$0, %gs:EPTI_AREA_CALL_RAX(%r11)
	movq	%gs:EPTI_AREA_CALL_OTHER(%r11), %r11
	swapgs
LABEL sysret_end

/* The guest's code handles a return to kernel mode. */
LABEL iret_checks
	{disp32} testb $3, 8(%rsp)
	PATCH	EPTI_PATCH_OFFSET, 1
	jnz	1f
	ud2
1:
LABEL iret_checks_end

/* One load for each register, all of the same length. */
LABEL loads
	.irp reg, ax, cx, dx, bx, sp, bp, si, di, 8, 9, 10, 11, 12, 13, 14, 15
	{disp32} movq 0(%rsp), %r\reg
	PATCH	EPTI_PATCH_OFFSET
	.endr
LABEL loads_end

/*
 * The user view has no kernel stack, so IRET takes a copy of the frame.  The guest's code
 * handles a return to a 16-bit stack in the LDT, for which IRET restores only SP.  If LAR
 * fails, so does the IRET.
 */
LABEL iret
	movabsq	%rax, %gs:EPTI_AREA_RAX
	PATCH	EPTI_PATCH_AREA
	movabsq	%gs:EPTI_AREA_SELF, %rax
	PATCH	EPTI_PATCH_AREA
	movq	%rcx, EPTI_AREA_RCX(%rax)
	movq	%rsp, EPTI_AREA_RSP(%rax)
LABEL iret_saved
LABEL iret_moved
	{disp32} leaq 0(%rsp), %rcx
	PATCH	EPTI_PATCH_OFFSET
	movq	%rax, %rsp
	testb	$4, 32(%rcx)
	jz	1f
	larl	32(%rcx), %eax
	testl	$DESCRIPTOR_32BIT, %eax
	jnz	1f
	ud2
1:	PUSH_FROM %rcx, EPTI_IRET_FRAME_SIZE
	xorl	%eax, %eax
	leal	EPTI_EPTP_USER(%rax), %ecx
	vmfunc
	movq	EPTI_IRET_FRAME_SIZE + EPTI_AREA_RAX(%rsp), %rax
	movq	EPTI_IRET_FRAME_SIZE + EPTI_AREA_RCX(%rsp), %rcx
LABEL iret_restored
	movq	$0, EPTI_IRET_FRAME_SIZE + EPTI_AREA_RAX(%rsp)
	movq	$0, EPTI_IRET_FRAME_SIZE + EPTI_AREA_RCX(%rsp)
	swapgs
LABEL iret_end

/* The immediate is a placeholder that needs 32 bits. */
LABEL group_test
	cmpl	$0x7fffffff, %gs:0
	PATCH	EPTI_PATCH_OFFSET, 4
	PATCH	EPTI_PATCH_IMMEDIATE
	{disp32} je 1f
1:
	PATCH	EPTI_PATCH_TARGET
LABEL group_test_end

LABEL verw
	verw	0(%rip)
	PATCH	EPTI_PATCH_TARGET
LABEL verw_end

LABEL swapgs
	swapgs
LABEL swapgs_end

LABEL sysexit
	sti
	sysexitl
LABEL sysexit_end

LABEL sysretq
	sysretq
LABEL sysretq_end

LABEL sysretl
	sysretl
LABEL sysretl_end

LABEL iretq
	iretq
LABEL iretq_end

LABEL jump
	JUMP_TO_TARGET
LABEL jump_end

	.subsection 1
LABEL patch_points_end

	.section .note.GNU-stack, "", @progbits
