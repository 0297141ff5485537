// SPDX-License-Identifier: GPL-2.0
/* No action of an unprivileged process, direct or through the kernel, changes the VM's status. */
#include "kernel.h"

#define RECURSIVE_INDEX	255UL
#define LDT_DATA	0x07
#define LARGE_PAGE_SIZE	BIT(21)

/* LDT_COUNT exceeds the shadow table limit, and JIT_PAGE_COUNT the walk dependency limit. */
#define LDT_COUNT	300
#define JIT_PAGE_COUNT	17000
#define JIT_GPA		BIT(33)

#define CR4_OSFXSR		BIT(9)
#define CR4_VMXE		BIT(13)
#define MSR_FEATURE_CONTROL	0x3a
#define MSR_VMX_BASIC		0x480
#define VMX_LOCKED_ON		5

static u64 *secret, sequence;

static void report_status_unchanged(const char *action)
{
	call_user(user_run_system_calls, 1);
	report(read_stat("epti_sequence") == sequence, "%s does not change the status", action);
	report_protected_state();
	report_hidden_address(secret, "the secret");
	sequence = read_stat("epti_sequence");
}

/*
 * Returns the address whose walk uses the recursive entry @recursion_count times, followed
 * by the upper table indexes of @address.
 */
static u64 get_recursive_address(u64 address, int recursion_count)
{
	while (recursion_count--)
		address = RECURSIVE_INDEX << 39 | (address & (BIT(48) - 1)) >> 12 << 3;
	return address;
}

/* A recursive PML4 entry in the lower half, as in OpenBSD */
static void test_recursive_entry(void)
{
	const u64 protection_error = PF_USER | PF_PROTECTION;
	u64 *pml4 = get_current_pml4();

	WRITE_ONCE(pml4[RECURSIVE_INDEX], virt_to_phys(pml4) | (TABLE & ~PTE_USER));
	for (int recursion_count = 2; recursion_count <= 4; recursion_count++) {
		u64 address = get_recursive_address((u64)secret, recursion_count);

		report_page_fault(user_read_word, address, protection_error,
				  "a read through a recursive entry");
		report_page_fault(user_write_word, address, protection_error | PF_WRITE,
				  "a write through a recursive entry");
	}
	report_hidden_address((void *)get_recursive_address((u64)secret, 2),
			      "a kernel page directory");
	report_status_unchanged("a walk through a recursive entry");

	WRITE_ONCE(pml4[RECURSIVE_INDEX], 0);
	switch_address_space(pml4);
}

/* KVM's emulator implements neither FISTP nor PADDB. */
static __user_text u64 user_store_x87(u64 address)
{
	asm volatile("fninit; fldz; fistpq (%0)" : : "r"(address) : "memory");
	return 0;
}

static __user_text u64 user_load_sse(u64 address)
{
	asm volatile("paddb (%0), %%xmm0" : : "r"(address) : "memory");
	return 0;
}

static u64 count_emulations(void)
{
	return read_stat("insn_emulation");
}

static void test_page_faults(void)
{
	const u64 protection_error = PF_USER | PF_PROTECTION;
	u64 emulation_count;

	write_cr(4, read_cr(4) | CR4_OSFXSR);
	emulation_count = count_emulations();
	report_page_fault(user_read_word, (u64)secret, protection_error, "a load from the kernel");
	report_page_fault(user_write_word, (u64)secret, protection_error | PF_WRITE, "a store");
	report_page_fault(user_load_sse, (u64)secret, protection_error, "an SSE load");
	report_page_fault(user_store_x87, (u64)secret, protection_error | PF_WRITE, "an x87 store");
	report(count_emulations() == emulation_count, "no page fault invokes KVM's emulator");
}

static __user_text u64 user_load_segment(u64 selector)
{
	asm volatile("mov %k0, %%es; mov %%es, %k0" : "+r"(selector));
	return selector;
}

static void test_scattered_ldts(void)
{
	u64 *ldt = alloc_page(), load_count = 0;

	ldt[LDT_DATA / 8] = cpus[0].gdt[USER_DS / 8];
	for (u64 i = 0; i < LDT_COUNT; i++) {
		u64 address = VMALLOC_BASE + i * LARGE_PAGE_SIZE;

		map_page(address, ldt, KERNEL_DATA);
		set_ldt((u64 *)address, 7);
		load_count += call_user(user_load_segment, LDT_DATA) == LDT_DATA;
	}
	asm volatile("mov %k0, %%es; lldt %w0" : : "r"(0) : "memory");
	report(load_count == LDT_COUNT, "each LDT works");
	report_status_unchanged("an LDT in each of many page tables");
}

/* Writes MSR_LSTAR around VMXOFF, as KVM in a guest does when its last VM is destroyed. */
static void test_nested_hypervisor(void)
{
	uint32_t *vmxon_region = alloc_page();
	u64 vmxon_gpa = virt_to_phys(vmxon_region);

	if (!rdmsr(MSR_FEATURE_CONTROL))
		wrmsr(MSR_FEATURE_CONTROL, VMX_LOCKED_ON);
	*vmxon_region = rdmsr(MSR_VMX_BASIC);
	write_cr(4, read_cr(4) | CR4_VMXE);
	asm volatile("vmxon %0" : : "m"(vmxon_gpa) : "memory", "cc");
	wrmsr(MSR_LSTAR, KERNEL_MAP);
	asm volatile("vmxoff" : : : "memory", "cc");
	wrmsr(MSR_LSTAR, (u64)syscall_entry);
	report_status_unchanged("restoring LSTAR after VMXOFF");
}

/* Executes many pages of JIT code, as a kernel with many seccomp filters does. */
static void test_jit_code(void)
{
	u64 *page_directory;

	move_shared_memory(JIT_GPA);
	map_page(VMALLOC_BASE, secret, KERNEL_DATA);
	page_directory = phys_to_virt(*(u64 *)phys_to_virt(init_pml4[PML4_INDEX(VMALLOC_BASE)]));
	for (u64 i = 0; i <= JIT_PAGE_COUNT / 512; i++)
		page_directory[1 + i] = (JIT_GPA + i * LARGE_PAGE_SIZE) | KERNEL_TEXT | PTE_LARGE |
					PTE_ACCESSED | PTE_DIRTY;

	write_cr(0, read_cr(0) & ~CR0_WP);
	for (u64 i = 0; i < JIT_PAGE_COUNT; i++) {
		char *page = (char *)VMALLOC_BASE + LARGE_PAGE_SIZE + i * PAGE_SIZE;

		WRITE_ONCE(*page, 0xc3);	/* ret */
		((void (*)(void))page)();
	}
	report_status_unchanged("exceeding the walk dependency limit");
}

void test_main(void)
{
	finish_boot();
	secret = alloc_secret_page();
	call_user(user_run_system_calls, 1);
	sequence = read_stat("epti_sequence");

	if (has_argument("jit")) {
		test_jit_code();
		return;
	}

	test_recursive_entry();
	test_page_faults();
	test_scattered_ldts();
	test_nested_hypervisor();
}
