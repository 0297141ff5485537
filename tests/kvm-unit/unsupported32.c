// SPDX-License-Identifier: GPL-2.0
/*
 * Invariant 5: a 32-bit kernel runs as on stock KVM, and is reported. Its #PF handler
 * loads CR3, but its data is unmapped only with the argument "kpti". With
 * "shared-page" it has no handler, and user code starts on a page that also contains
 * kernel code.
 */
#include "layout.h"
#include "multiboot.h"
#include "report.h"
#include "snippets.h"

#define STRING(...)	#__VA_ARGS__
#define EXPAND(...)	STRING(__VA_ARGS__)

#define RFLAGS_IOPL3	0x3002
#define USER_LARGE_PAGE	0x87
#define KERNEL_TEXT_PAGE	0x81
#define KERNEL_DATA_PAGE	0x83
#define KERNEL_BASE	0xc0000000
#define INTERRUPT_GATE	0x8e00
#define PF_VECTOR	14

asm(".pushsection .text.boot, \"ax\"\n"
EXPAND(MULTIBOOT_HEADER(_end, start)) "\n"
"start:	mov	$" EXPAND(HEAP_START) ", %esp\n"
"	push	" EXPAND(MULTIBOOT_CMDLINE) "(%ebx)\n"
"	call	start_kernel\n"
"page_fault_entry:\n"
"	mov	%eax, %cr3\n"
"	ud2\n"
"shared_user_start:\n"
"	call	user_main\n"
"	.balign	" EXPAND(PAGE_SIZE) "\n"
"own_user_start:\n"
"	call	user_main\n"
"	.balign	" EXPAND(PAGE_SIZE) "\n"
"	.popsection");

static uint32_t idt[PF_VECTOR + 1][2];

static uint64_t gdt[] = {
	[USER32_CS / 8] = 0x00cffb000000ffff,
	[USER_DS / 8] = 0x00cff3000000ffff,
	[TSS_SELECTOR / 8] = 0x0000890000000067 | (uint64_t)HEAP_START << 16,
};

static _Alignas(PAGE_SIZE) uint32_t page_directory[1024];

void user_main(void)
{
	uint16_t cs;

	asm volatile("mov %%cs, %0" : "=r"(cs));
	report(cs == USER32_CS, USER_CODE_RUNS);
	if (has_argument("kpti"))
		report_kpti_state();
	else
		report_exposed_state(KVM_EPTI_REASON_GUEST_32BIT);
	report_summary();
}

void start_kernel(const char *command_line)
{
	const uint32_t cr4_pse = 0x10, cr0_paging = 0x80000031;
	const uint16_t gdtr[] = { sizeof(gdt) - 1, (uint32_t)gdt, (uint32_t)gdt >> 16 };
	const uint16_t idtr[] = { sizeof(idt) - 1, (uint32_t)idt, (uint32_t)idt >> 16 };
	const uint32_t handler_address = KERNEL_BASE + (uint32_t)page_fault_entry;
	bool uses_shared_page;

	set_arguments(command_line);
	uses_shared_page = has_argument("shared-page");
	for (uint32_t i = 0; i < RAM_END >> 22; i++)
		page_directory[i] = i << 22 | USER_LARGE_PAGE;
	page_directory[handler_address >> 22] = LOAD_ADDRESS | KERNEL_TEXT_PAGE;
	if (!has_argument("kpti"))
		page_directory[KERNEL_BASE >> 22] = KERNEL_DATA_PAGE;

	idt[PF_VECTOR][0] = KERNEL32_CS << 16 | (handler_address & 0xffff);
	idt[PF_VECTOR][1] = (handler_address & 0xffff0000) | INTERRUPT_GATE;
	if (!uses_shared_page)
		asm volatile("lidt %0" : : "m"(idtr));
	asm volatile("lgdt %0; mov %1, %%cr4; mov %2, %%cr3; mov %3, %%cr0"
		     : : "m"(gdtr), "r"(cr4_pse), "r"(page_directory), "r"(cr0_paging) : "memory");

	asm volatile("ltr %w0" : : "r"(TSS_SELECTOR));
	asm volatile("mov %0, %%ds; mov %0, %%es; push %0; push %1; push %2; push %3; push %4; iret"
		     : : "r"(USER_DS), "i"(HEAP_START), "i"(RFLAGS_IOPL3), "i"(USER32_CS),
			 "r"(uses_shared_page ? shared_user_start : own_user_start) : "memory");
}
