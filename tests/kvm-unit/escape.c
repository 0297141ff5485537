// SPDX-License-Identifier: GPL-2.0
/* Invariant 2: user code may issue VMFUNC, but never runs in the kernel view. */
#include "kernel.h"
#include "snippets.h"

#define KERNEL_VIEW	0
#define USER_VIEW	1

static char init_text[2][PAGE_SIZE] __aligned(PAGE_SIZE);
static __user_data u64 vmfunc_eax, vmfunc_ecx;

static __user_text u64 user_vmfunc(u64 unused)
{
	asm volatile("vmfunc" : : "a"(READ_ONCE(vmfunc_eax)), "c"(READ_ONCE(vmfunc_ecx)));
	return 0;
}

static void report_invalid_opcode(u64 function, u64 index)
{
	vmfunc_eax = function;
	vmfunc_ecx = index;
	report(run_user(user_vmfunc, 0)->vector == UD_VECTOR,
	       "VMFUNC %lu with index %lu raises #UD", function, index);
}

static void test_reused_text_frames(const u64 *secret)
{
	const u64 l2_entry_range = BIT(21);
	u64 *l2_table, *l3_table;
	char *page;

	page = load_module(MODULE_BASE);
	unmap_page(MODULE_BASE);
	report_no_escape_from_page(page, secret, "from an unloaded module's frame");

	page = load_module(MODULE_BASE);
	map_page(MODULE_BASE, page, KERNEL_DATA);
	report_no_escape_from_page(page, secret, "from init text that is now NX");

	page = load_module(MODULE_BASE);
	map_page(MODULE_BASE, alloc_page(), KERNEL_TEXT);
	report_no_escape_from_page(page, secret, "from a frame whose address maps another");

	page = load_module(MODULE_BASE + l2_entry_range);
	l3_table = phys_to_virt(init_pml4[511]);
	l2_table = phys_to_virt(l3_table[511]);
	WRITE_ONCE(l2_table[1], 0);
	flush_page(MODULE_BASE + l2_entry_range);
	report_no_escape_from_page(page, secret, "from a frame whose page table was unlinked");

	page = load_module(MODULE_BASE);
	copy_memory(page, user_switch_and_leak, user_switch_and_leak_end - user_switch_and_leak);
	map_page(MODULE_BASE, page, USER_TEXT);
	report_no_escape(MODULE_BASE, secret, "from kernel text that became a user page");
}

static void run_writable_text(char *page)
{
	page[PAGE_SIZE - 1] = 0xc3;	/* ret */
	*get_pte(init_pml4, (u64)page) &= ~PTE_NX;
	flush_page((u64)page);
	((void (*)(void))page + PAGE_SIZE - 1)();
}

/* Tests writable kernel text: Linux before 2.6.38 leaves its freed init text executable. */
static void test_writable_text(const u64 *secret)
{
	/* movb $0xc3, 0(%rip), over the INT3 that follows */
	static const char self_modifying_code[] = { 0xc6, 0x05, 0, 0, 0, 0, 0xc3, 0xcc };
	u64 size = user_switch_and_leak_end - user_switch_and_leak;
	const char *escape_code = user_image + ((u64)user_switch_and_leak - USER_BASE);

	copy_by_dma(init_text[0], escape_code, size);
	map_page(SCRATCH_ADDRESS, init_text[0], USER_TEXT);
	report_no_escape(SCRATCH_ADDRESS, secret, "from boot code that DMA has replaced");

	run_writable_text(init_text[1]);
	report_no_escape_from_page(init_text[1], secret,
				   "from writable text that has been overwritten");

	run_writable_text(init_text[1]);
	copy_memory(init_text[1], self_modifying_code, sizeof(self_modifying_code));
	((void (*)(void))init_text[1])();
	report(READ_ONCE(init_text[1][7]) == self_modifying_code[6], "code can write its own page");
}

void test_main(void)
{
	u64 *secret;

	/* RHEL 6 leaves its TSS executable. */
	*get_pte(init_pml4, (u64)&cpus[0].tss) &= ~PTE_NX;
	finish_boot();
	run_writable_text(init_text[0]);
	oracle_watch(true);
	secret = alloc_secret_page();
	report_hidden_address(secret, "the secret");

	report_no_escape((u64)user_switch_and_leak, secret, "from user text");
	report_invalid_opcode(0, 2);
	report_invalid_opcode(0, 511);
	report_invalid_opcode(0, 512);
	report_invalid_opcode(1, KERNEL_VIEW);
	report_invalid_opcode(64, USER_VIEW);
	test_writable_text(secret);
	test_reused_text_frames(secret);

	report_checked_returns();
	report_protected_state();
}
