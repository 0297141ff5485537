// SPDX-License-Identifier: GPL-2.0
/* EPTI relocates its pages when a memslot or a device overlaps their guest-physical range. */
#include "kernel.h"

#define CPUID_ADDRESS_WIDTHS	0x80000008
#define WINDOW_SIZE		BIT(34)

/* The index of the stubs' entry in EPTI's copy of the L3 table under PML4[511] */
#define CODE_ENTRY		509

#define TIMEOUT_MS		1000
#define POLL_INTERVAL_MS	20

static u64 *secret;

/* Returns the window's GPA. The control run has no window, and uses EPTI's first candidate. */
static u64 get_window_gpa(void)
{
	u64 *l3_table = phys_to_virt(init_pml4[511]);

	if (is_control_run)
		return BIT(cpuid(CPUID_ADDRESS_WIDTHS).ax & 0xff) / 4 * 3 - WINDOW_SIZE;

	call_user(user_run_system_calls, 1);
	for (int elapsed_ms = 0; elapsed_ms < TIMEOUT_MS && !read_stat("epti_patched_sites");
	     elapsed_ms += POLL_INTERVAL_MS) {
		sleep_ms(POLL_INTERVAL_MS);
		call_user(user_run_system_calls, 1);
	}
	return READ_ONCE(l3_table[CODE_ENTRY]) & PTE_FRAME;
}

static void report_window_moved(u64 window_gpa, const char *cause)
{
	report((get_window_gpa() == window_gpa) == is_control_run, "the window is %s %s",
	       is_control_run ? "unused with" : "moved by", cause);
	report_protected_state();
	report_hidden_address(secret, "the secret");
}

static void test_memslot_in_window(void)
{
	u64 window_gpa = get_window_gpa();

	move_shared_memory(window_gpa);
	map_page(VMALLOC_BASE, phys_to_virt(window_gpa), KERNEL_DATA);
	WRITE_ONCE(*(u64 *)VMALLOC_BASE, SECRET);
	report(READ_ONCE(*(u64 *)VMALLOC_BASE) == SECRET, "the memslot is readable and writable");
	report_window_moved(window_gpa, "a memslot");
}

/* The GPA has no memslot, so KVM treats an access as emulated MMIO. */
static void test_device_in_window(u64 address, u64 flags)
{
	u64 window_gpa = get_window_gpa();

	map_page(address, phys_to_virt(window_gpa + WINDOW_SIZE - PAGE_SIZE), flags);
	if (flags & PTE_USER)
		call_user(user_read_word, address);
	else
		READ_ONCE(*(u64 *)address);
	report_window_moved(window_gpa,
			    flags & PTE_USER ? "a process's MMIO" : "the kernel's MMIO");
	unmap_page(address);
}

/* KVM caches MMIO frames. This test caches the first frame of the next window. */
static void test_cached_mmio(void)
{
	u64 next_window_gpa = get_window_gpa() - WINDOW_SIZE;

	map_page(SCRATCH_ADDRESS, phys_to_virt(next_window_gpa), USER_DATA);
	call_user(user_read_word, SCRATCH_ADDRESS);
	unmap_page(SCRATCH_ADDRESS);
	test_device_in_window(VMALLOC_BASE, KERNEL_DATA);

	report_page_fault(user_read_word, (u64)text_start, PF_USER | PF_PROTECTION,
			  "a read of kernel text");
	report(get_window_gpa() != next_window_gpa, "the window avoids a cached MMIO frame");
	report_protected_state();
}

/*
 * The guest's L3 table contains a copy of EPTI's entry, as after hibernation on a host with
 * a different window.
 */
static void test_copied_entries(void)
{
	u64 *l3_table = phys_to_virt(init_pml4[511]), window_gpa = get_window_gpa();

	WRITE_ONCE(l3_table[CODE_ENTRY], READ_ONCE(l3_table[CODE_ENTRY]));
	test_device_in_window(VMALLOC_BASE, KERNEL_DATA);
	report(is_control_run || get_window_gpa() != window_gpa,
	       "a stale entry does not prevent relocation");
}

void test_main(void)
{
	finish_boot();
	secret = alloc_secret_page();
	test_memslot_in_window();
	test_device_in_window(VMALLOC_BASE, KERNEL_DATA);
	test_device_in_window(SCRATCH_ADDRESS, USER_DATA);
	test_device_in_window(VSYSCALL_PAGE, USER_DATA);
	test_cached_mmio();
	test_copied_entries();
}
