/* SPDX-License-Identifier: GPL-2.0 */
/* A model of Linux 6.1's exits on a CPU with MDS: VERW, whose operand is in the text section. */
	endbr64
	swapgs
	call	*%rax
	cmpq	%rcx, %r11
	jne	1f
	popq	%rdi
	popq	%rsp
	swapgs
	verw	4f(%rip)
	sysretq
	int3

1:	popq	%rdi
	swapgs
	verw	4f(%rip)
	jmp	2f
	int3

2:	testb	$4, 32(%rsp)
	jnz	3f
	iretq

3:	pushq	%rdi			/* espfix path: SS is in the LDT */
	ud2

4:	.short	0x18
