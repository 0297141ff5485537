/* SPDX-License-Identifier: GPL-2.0 */
/* A model of Linux 6.12's exits: IRETQ follows a test of CS, and there is a 32-bit SYSRET. */
	endbr64
	swapgs
	call	*%rax
	testb	%al, %al
	jz	2f
	js	1f
	popq	%rdi
	popq	%rsp
	swapgs
	verw	5f(%rip)
	sysretq
	int3

1:	xorl	%r8d, %r8d
	swapgs
	verw	5f(%rip)
	sysretl
	int3

2:	addq	$8, %rsp
	swapgs
	verw	5f(%rip)
	testb	$3, 8(%rsp)
	jnz	3f
	ud2

3:	testb	$4, 32(%rsp)
	jnz	4f
	iretq

4:	pushq	%rdi			/* espfix path: SS is in the LDT */
	ud2

5:	.short	0x18
