// SPDX-License-Identifier: GPL-2.0
/* Invariant 5: a guest with an unsupported memory layout runs as on stock KVM, and is reported. */
#include "kernel.h"
#include "snippets.h"

#define RECURSIVE_INDEX	493
#define LOW_ALIAS	0x40000000UL
#define LOW_INDEX	1
#define LDT_GATE	0x07
#define USER_CALL_GATE	0xec
#define CALL_FRAME_SIZE	32

static u64 print_user_marker(u64 unused)
{
	print_line(USER_CODE_RUNS);
	return 0;
}

static __user_text u64 user_print_marker(u64 count)
{
	call_kernel(print_user_marker, 0);
	return user_run_system_calls(count);
}

/* Boots with a recursive PML4 entry in the upper half, as Windows does. */
static void boot_with_recursive_entry(void)
{
	u64 *pml4 = create_address_space();

	init_pml4[RECURSIVE_INDEX] = virt_to_phys(init_pml4) | (TABLE & ~PTE_USER);
	pml4[RECURSIVE_INDEX] = virt_to_phys(pml4) | (TABLE & ~PTE_USER);
	switch_address_space(pml4);
	wrmsr(MSR_LSTAR, (u64)syscall_entry);
}

/* Boots with the entry code in the lower half, as in a kernel that identity-maps memory. */
static void boot_with_low_entry(void)
{
	switch_address_space(create_address_space());
	for (char *page = text_start; page < text_end; page += PAGE_SIZE)
		map_page(LOW_ALIAS + virt_to_phys(page), page, KERNEL_TEXT);
	/* The entry code calls dispatch_event() by a RIP-relative address. */
	for (char *page = text_end; page < image_end; page += PAGE_SIZE)
		map_page(LOW_ALIAS + virt_to_phys(page), page, KERNEL_DATA);
	wrmsr(MSR_LSTAR, LOW_ALIAS + virt_to_phys(syscall_entry));
}

static void boot_with_low_idt(void)
{
	struct table_pointer idtr = { PAGE_SIZE - 1, LOW_ALIAS };

	switch_address_space(create_address_space());
	map_page(LOW_ALIAS, idt, KERNEL_DATA);
	asm volatile("lidt %0" : : "m"(idtr) : "memory");
	wrmsr(MSR_LSTAR, (u64)syscall_entry);
}

static void boot_on_user_pages(void)
{
	switch_address_space(create_address_space());
	for (char *page = text_start; page < text_end; page += PAGE_SIZE)
		map_page((u64)page, page, USER_TEXT);
	wrmsr(MSR_LSTAR, (u64)syscall_entry);
}

/* The L3 table is in both halves, so EPTI can neither hide it nor expose it. */
static void boot_with_shared_l3(void)
{
	finish_boot();
	WRITE_ONCE(get_current_pml4()[LOW_INDEX], init_pml4[PML4_INDEX(DIRECT_MAP)]);
	report(run_user(user_read_word, (u64)LOW_INDEX << 39)->vector == PF_VECTOR,
	       "the kernel's pages fault in the lower half too");
}

/* Adds a supervisor-only table to the lower half, which EPTI cannot hide. */
static void boot_with_low_supervisor_table(void)
{
	finish_boot();
	WRITE_ONCE(get_current_pml4()[LOW_INDEX], virt_to_phys(alloc_page()) | (TABLE & ~PTE_USER));
}

static __user_text u64 user_call_gate(u64 selector)
{
	struct { uint32_t offset; uint16_t selector; } __packed gate = { 0, selector };
	u64 handler_rsp;

	asm volatile("lcall *%1" : "=a"(handler_rsp) : "m"(gate) : "memory");
	return handler_rsp;
}

/* The user view then maps the real TSS instead of a shadow TSS. */
static u64 *move_gdt_to_tss_page(void)
{
	u64 *gdt = &cpus[0].tss_page_data + 1;
	struct table_pointer gdtr = { sizeof(cpus[0].gdt) - 1, (u64)gdt };

	copy_memory(gdt, cpus[0].gdt, sizeof(cpus[0].gdt));
	asm volatile("lgdt %0" : : "m"(gdtr) : "memory");
	return gdt;
}

static void boot_with_call_gate(void)
{
	const bool in_ldt = has_argument("ldt"), to_ring_1 = has_argument("ring-1");
	u64 *gdt = has_argument("gdt-on-tss-page") ? move_gdt_to_tss_page() : cpus[0].gdt;
	u64 *ldt = alloc_page(), handler_rsp;

	finish_boot();
	if (has_argument("late"))
		call_user(user_run_system_calls, 1);
	if (in_ldt)
		set_ldt(ldt, 15);
	cpus[0].tss.rsp1 = cpus[0].tss.rsp0;
	set_gate(in_ldt ? ldt : &gdt[TEST_SELECTOR / 8], gate_entry,
		 to_ring_1 ? RING_1_CS : KERNEL_CS, USER_CALL_GATE, 0);

	handler_rsp = call_user(user_call_gate, in_ldt ? LDT_GATE : TEST_SELECTOR | 3);
	report(handler_rsp == cpus[0].stack_top - CALL_FRAME_SIZE,
	       "a call gate works, on the TSS's stack");
}

/* KVM cannot emulate an x87 store, and EPTI must keep the loaded PML4 write-tracked. */
static void boot_with_untrackable_write(void)
{
	u64 entry = virt_to_phys(alloc_page()) | TABLE;

	finish_boot();
	call_user(user_run_system_calls, 1);
	switch_address_space(init_pml4);
	asm volatile("fninit; fildq %1; fistpq %0" : "=m"(init_pml4[RECURSIVE_INDEX]) : "m"(entry));
	report(READ_ONCE(init_pml4[RECURSIVE_INDEX]) == entry,
	       "an x87 store to the PML4 takes effect");
	switch_address_space(create_address_space());
}

/* Leaves long mode without writing MSR_LSTAR, as kexec into a 32-bit kernel does. */
static void boot_and_leave_long_mode(void)
{
	const u64 code_gpa = virt_to_phys(run_with_32_bit_paging) & PTE_FRAME;
	const u64 large_page_size = BIT(22);
	uint32_t *page_directory = alloc_page();

	finish_boot();
	call_user(user_run_system_calls, 1);
	page_directory[code_gpa / large_page_size] =
		(code_gpa & -large_page_size) | PTE_PRESENT | PTE_LARGE;
	map_page(code_gpa, phys_to_virt(code_gpa), KERNEL_TEXT);
	run_with_32_bit_paging(virt_to_phys(page_directory));
}

void test_main(void)
{
	enum kvm_epti_reason reason = KVM_EPTI_REASON_KERNEL_IN_LOWER_HALF;

	if (has_argument("low-entry")) {
		boot_with_low_entry();
	} else if (has_argument("low-idt")) {
		boot_with_low_idt();
	} else if (has_argument("shared-l3")) {
		boot_with_shared_l3();
	} else if (has_argument("low-table")) {
		boot_with_low_supervisor_table();
	} else if (has_argument("recursive")) {
		boot_with_recursive_entry();
		reason = KVM_EPTI_REASON_RECURSIVE_TABLES;
	} else if (has_argument("call-gate")) {
		boot_with_call_gate();
		reason = KVM_EPTI_REASON_CALL_GATES;
	} else if (has_argument("untrackable-write")) {
		boot_with_untrackable_write();
		reason = KVM_EPTI_REASON_UNTRACKABLE_WRITE;
	} else if (has_argument("unsupported-host")) {
		finish_boot();
		reason = KVM_EPTI_REASON_HOST_UNSUPPORTED;
	} else if (has_argument("leave-long-mode")) {
		boot_and_leave_long_mode();
		reason = KVM_EPTI_REASON_GUEST_32BIT;
	} else {
		boot_on_user_pages();
		reason = KVM_EPTI_REASON_KERNEL_ON_USER_PAGES;
	}

	report(call_user(user_print_marker, 100) == 100, "system calls work");
	report(is_leaked(alloc_secret_page()), "the kernel leaks as on stock KVM");
	report_exposed_state(reason);
}
