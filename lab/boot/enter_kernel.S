/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Replaces the decompressor of a bzImage: enter long mode, and jump to the
 * kernel that Bochs has loaded. The setup code calls this at 1 MiB, with the
 * boot parameters in %esi (Linux's Documentation/arch/x86/boot.rst).
 */

#define BOOT_CS		0x10
#define CR0_PG		0x80000000
#define CR4_PAE		0x20
#define MSR_EFER	0xc0000080
#define EFER_LME	0x100
#define TABLE_FLAGS	0x3
#define HUGE_PAGE_FLAGS	0x83
#define HUGE_PAGE_SIZE	0x200000
#define PAGE_SIZE	0x1000

	.code32
	.globl	_start
_start:
	lgdt	gdt_descriptor
	mov	$CR4_PAE, %eax
	mov	%eax, %cr4
	mov	$pml4, %eax
	mov	%eax, %cr3
	mov	$MSR_EFER, %ecx
	rdmsr
	or	$EFER_LME, %eax
	wrmsr
	mov	%cr0, %eax
	or	$CR0_PG, %eax
	mov	%eax, %cr0
	ljmp	$BOOT_CS, $1f

	.code64
1:	mov	%esi, %esi
	mov	$KERNEL_ENTRY, %eax
	jmp	*%rax

gdt_descriptor:
	.word	gdt_end - gdt - 1
	.long	gdt
gdt:
	.quad	0, 0, 0x00af9a000000ffff, 0x00cf92000000ffff
gdt_end:

	/* An identity mapping of the first GiB */
	.balign	PAGE_SIZE
pml4:
	.quad	pdpt + TABLE_FLAGS
	.balign	PAGE_SIZE, 0
pdpt:
	.quad	page_directory + TABLE_FLAGS
	.balign	PAGE_SIZE, 0
page_directory:
	.set	address, 0
	.rept	512
	.quad	address + HUGE_PAGE_FLAGS
	.set	address, address + HUGE_PAGE_SIZE
	.endr
