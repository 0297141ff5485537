/* SPDX-License-Identifier: GPL-2.0 */
/* Boot code: from the multiboot loader or a SIPI to start_cpu() in the upper half. */
#include "layout.h"
#include "multiboot.h"

#define PHYSICAL(symbol) ((symbol) - KERNEL_MAP)

	.section .text.boot, "ax"
	MULTIBOOT_HEADER(PHYSICAL(image_end), PHYSICAL(start32))

	.code16
	.globl	ap_start
ap_start:
	lgdtl	%cs:boot_gdt_pointer - ap_start
	mov	$1, %eax
	mov	%eax, %cr0
	ljmpl	$KERNEL32_CS, $PHYSICAL(enter_long_mode)
boot_gdt_pointer:
	.word	KERNEL_DS + 7
	.long	PHYSICAL(gdt_template)
	.globl	ap_start_end
ap_start_end:

	.code32
start32:
	mov	MULTIBOOT_CMDLINE(%ebx), %edi
	lgdt	PHYSICAL(boot_gdt_pointer)
enter_long_mode:
	mov	$KERNEL_DS, %eax
	mov	%eax, %ds
	mov	%eax, %es
	mov	%eax, %ss
	mov	$0xa0, %eax		/* PGE, PAE */
	mov	%eax, %cr4
	mov	$PHYSICAL(boot_pml4), %eax
	mov	%eax, %cr3
	mov	$MSR_EFER, %ecx
	mov	$0x901, %eax		/* NXE, LME, SCE */
	xor	%edx, %edx
	wrmsr
	mov	$0x80010031, %eax	/* PG, WP, NE, ET, PE */
	mov	%eax, %cr0
	ljmp	$KERNEL_CS, $PHYSICAL(1f)

	.code64
1:	mov	%edi, %edi
	mov	boot_stack_top, %rsp
	mov	$start_cpu, %rax
	call	*%rax

	/* Every GiB of the virtual address space maps the first GiB of physical memory. */
	.data
	.balign	PAGE_SIZE
boot_pml4:
	.rept	512
	.quad	PHYSICAL(boot_l3) + 3
	.endr
boot_l3:
	.rept	512
	.quad	0x83
	.endr

	.section .note.GNU-stack, "", @progbits
