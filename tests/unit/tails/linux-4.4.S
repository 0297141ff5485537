/* SPDX-License-Identifier: GPL-2.0 */
/* A model of Linux 4.4's exits: registers are loaded after SWAPGS, and nothing runs VERW. */
	swapgs
	movq	%rsp, %gs:0x100
	movq	%gs:0x108, %rsp
	call	*%rax
	cmpq	%rcx, %r11
	jne	1f
	movq	152(%rsp), %rsp
	swapgs
	sysretq

1:	swapgs
	nopl	(%rax)			/* a paravirtual call, patched to a NOP */
	jmp	2f
	int3

2:	.set	.Loffset, 0
	.irp	reg, 15, 14, 13, 12, bp, bx, 11, 10, 9, 8, ax, cx, dx, si, di
	movq	.Loffset(%rsp), %r\reg
	.set	.Loffset, .Loffset + 8
	.endr
	subq	$-128, %rsp
	jmp	3f
	int3

3:	testb	$4, 32(%rsp)
	jnz	4f
	iretq

4:	pushq	%rax			/* espfix path: SS is in the LDT */
	swapgs
	movq	%gs:0x110, %rax
	swapgs
	movq	%rax, %rsp
	popq	%rax
	jmp	3b
