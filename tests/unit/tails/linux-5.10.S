/* SPDX-License-Identifier: GPL-2.0 */
/* A model of Linux 5.10's exits, with KPTI's switches patched out and paravirtual padding. */
	swapgs
	jmp	1f
	movq	%rsp, %cr3
1:	call	*%rax
	cmpq	%rcx, %r11
	jne	2f
	popq	%rdi
	popq	%rsp
	swapgs
	sysretq
	int3

2:	popq	%rdi
	swapgs
	xchgw	%ax, %ax
	jmp	3f
	nopl	0(%rax, %rax)

3:	testb	$4, 32(%rsp)
	jnz	4f
	iretq

4:	pushq	%rdi			/* espfix path: SS is in the LDT */
	swapgs
	movq	%gs:0x110, %rdi
	swapgs
	movq	%rdi, %rsp
	jmp	3b
