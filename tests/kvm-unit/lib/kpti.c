// SPDX-License-Identifier: GPL-2.0
/* The two properties by which EPTI detects KPTI. */
#include "kernel.h"

u64 entry_saved_rax;

asm(".pushsection .text\n"
"	.globl	reloading_syscall_entry\n"
"reloading_syscall_entry:\n"
"	mov	%rax, entry_saved_rax(%rip)\n"
"	mov	%cr3, %rax\n"
"	mov	%rax, %cr3\n"
"	mov	entry_saved_rax(%rip), %rax\n"
"	jmp	syscall_entry\n"
"	.popsection");

void boot_without_direct_map(const void *entry)
{
	u64 *pml4 = create_address_space();

	pml4[PML4_INDEX(DIRECT_MAP)] = 0;
	wrmsr(MSR_LSTAR, (u64)entry);
	switch_address_space(pml4);
}

void run_with_direct_map(void (*function)(void))
{
	const u64 cr3 = read_cr(3);

	switch_address_space(init_pml4);
	function();
	write_cr(3, cr3);
}
