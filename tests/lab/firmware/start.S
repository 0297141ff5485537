/* SPDX-License-Identifier: GPL-2.0 */
/* Boot code from reset to main() in long mode, and the guest's code fragments. */
#include "layout.h"

#define DEFINE(name) .globl name; name:

	.section .text.start, "ax"
	.code16
start:
	mov	$IMAGE >> 4, %ax
	mov	%ax, %es
	xor	%si, %si
	xor	%di, %di
	mov	$0x8000, %cx
	rep movsw %cs:(%si), %es:(%di)
	ljmp	$IMAGE >> 4, $1f - start

1:	movl	$BOOT_TABLES + 0x1003, BOOT_TABLES
	movl	$BOOT_TABLES + 0x2003, BOOT_TABLES + 0x1000
	movl	$0x83, BOOT_TABLES + 0x2000
	mov	$BOOT_TABLES, %eax
	mov	%eax, %cr3
	mov	$CR4_BITS, %eax
	mov	%eax, %cr4
	mov	$0xc0000080, %ecx
	mov	$0x901, %eax		/* NXE, LME, SCE */
	xor	%edx, %edx
	wrmsr
	lgdtl	%cs:gdt_pointer - start
	mov	$CR0_BITS, %eax
	mov	%eax, %cr0
	ljmpl	$KERNEL_CS, $1f
gdt_pointer:
	.word	GDT_LIMIT
	.long	gdt

	.code64
1:	mov	$IMAGE, %esp
	call	main

/* Enters the guest with the registers in regs, and returns at its VM exit. */
DEFINE(enter_guest)
	mov	$0x6c14, %eax		/* HOST_RSP */
	vmwrite	%rsp, %rax
	mov	$0x6c16, %eax		/* HOST_RIP */
	mov	$1f, %ecx
	vmwrite	%rcx, %rax
	mov	regs, %rax
	mov	regs + 8, %rcx
	mov	regs + 16, %rdx
	mov	regs + 24, %rdi
	mov	regs + 32, %rsi
	vmresume
	vmlaunch
	ud2
1:	mov	%rax, regs
	mov	%rcx, regs + 8
	mov	%rdx, regs + 16
	ret

DEFINE(guest_read)
	mov	(%rdi), %rax
	vmcall
DEFINE(guest_write)
	mov	%rax, (%rdi)
	vmcall
DEFINE(guest_read_and_clear)
	mov	(%rdi), %rax
	verw	(%rsp)
	mov	(%rsi), %rax
	verw	%ax
	vmcall
DEFINE(guest_switch_and_jump)
	vmfunc
DEFINE(guest_jump)
	jmp	*%rdi
DEFINE(guest_load_cr3)
	mov	%rdi, %cr3
	vmcall
DEFINE(guest_invlpg)
	invlpg	(%rdi)
	vmcall
DEFINE(guest_int)
	int	$0x80
DEFINE(guest_ud2)
	ud2
DEFINE(guest_iret)
	iretq
DEFINE(guest_lidt)
	lidt	(%rdi)
DEFINE(guest_syscall)
	syscall
DEFINE(guest_sysret)
	mov	%rdi, %r11
	sysretq
DEFINE(guest_oracle)
	rdtsc
DEFINE(guest_nops)
	.fill	8, 1, 0x90
DEFINE(guest_done)
	vmcall
DEFINE(guest_handler)
	nop
	vmcall

	.data
	.balign	4096
DEFINE(gdt)
	.quad	0
	.quad	0x00af9b000000ffff	/* KERNEL_CS */
	.quad	0x00cf93000000ffff
	.quad	0x00cff3000000ffff	/* USER_DS */
	.quad	0x00affb000000ffff	/* USER_CS */
	.balign	4096

	.section .note.GNU-stack, "", @progbits
