// SPDX-License-Identifier: GPL-2.0
/* EPTI is not needed while the guest's own KPTI is enabled, in any memory layout. */
#include "kernel.h"
#include "snippets.h"

#define RECURSIVE_INDEX	493
#define SCATTERED_TABLE_COUNT	1100

/* EPTI checks for KPTI once per second. */
#define PROBE_INTERVAL_MS	1100

/* The CR3 value that kpti_syscall_entry loads, or 0 while KPTI is disabled */
u64 kernel_cr3;
static u64 *kernel_pml4, *user_pml4;

/* The kernel's image is mapped in both PML4s, and the direct map only in kernel_pml4. */
asm(".pushsection .text\n"
"kpti_syscall_entry:\n"
"	cmpq	$0, kernel_cr3(%rip)\n"
"	je	syscall_entry\n"
"	mov	kernel_cr3(%rip), %rax\n"
"	mov	%rax, %cr3\n"
"	jmp	syscall_entry\n"
"	.popsection");

static u64 run_process(bool use_kpti, function_t function, u64 argument)
{
	kernel_cr3 = use_kpti ? virt_to_phys(kernel_pml4) : 0;
	switch_address_space(use_kpti ? user_pml4 : kernel_pml4);
	/* The direct map is global. */
	write_cr(4, read_cr(4) & ~CR4_PGE);
	return call_user(function, argument);
}

static __user_text u64 user_exit_to_kvm(u64 unused)
{
	return cpuid(0).ax;
}

static void run_after_probe_interval(bool use_kpti)
{
	sleep_ms(PROBE_INTERVAL_MS);
	run_process(use_kpti, user_exit_to_kvm, 0);
}

/* Maps pages under many page tables, like the per-CPU entry areas of a guest with many vCPUs. */
static void map_sparse_entry_areas(void)
{
	const u64 base = KERNEL_ADDRESS(508), page = virt_to_phys(alloc_page());

	for (u64 i = 0; i < SCATTERED_TABLE_COUNT; i++)
		*get_pte(init_pml4, base + i * BIT(21)) = page | KERNEL_DATA;
}

/* Executes kernel code on a user page, as FreeBSD's secondary CPUs do during boot. */
static void run_kernel_on_user_page(void)
{
	char *page = alloc_page();

	*page = 0xc3;	/* ret */
	map_page(MODULE_BASE, page, USER_TEXT);
	((void (*)(void))MODULE_BASE)();
	unmap_page(MODULE_BASE);
}

static void boot_with_kpti(void)
{
	map_sparse_entry_areas();
	kernel_pml4 = create_address_space();
	user_pml4 = create_address_space();
	user_pml4[PML4_INDEX(DIRECT_MAP)] = 0;
	if (has_argument("recursive"))
		kernel_pml4[RECURSIVE_INDEX] = virt_to_phys(kernel_pml4) | (TABLE & ~PTE_USER);
	if (has_argument("recursive") && !has_argument("privileged-first"))
		user_pml4[RECURSIVE_INDEX] = virt_to_phys(user_pml4) | (TABLE & ~PTE_USER);

	switch_address_space(kernel_pml4);
	wrmsr(MSR_LSTAR, (u64)kpti_syscall_entry);
	if (has_argument("user-pages"))
		run_kernel_on_user_page();
}

void test_main(void)
{
	u64 *secret = alloc_page();

	*secret = SECRET;
	boot_with_kpti();

	/* Windows starts with a privileged process. */
	if (has_argument("privileged-first")) {
		run_process(false, user_exit_to_kvm, 0);
		report_stat("epti_state",
			    is_control_run ? KVM_EPTI_STATE_EXPOSED : KVM_EPTI_STATE_PENDING);
		run_after_probe_interval(true);
	}

	report(run_process(true, user_leak_word, (u64)secret) != SECRET, "KPTI hides the secret");
	report_kpti_state();
	if (has_argument("user-pages"))
		return;

	run_after_probe_interval(false);
	if (has_argument("recursive")) {
		print_line("After a process without KPTI, the status is unchanged:");
		report_kpti_state();
	} else {
		print_line("After KPTI is disabled, EPTI activates:");
		report_hidden_address(secret, "the secret");
	}
}
