// SPDX-License-Identifier: GPL-2.0
/* Invariant 4: neither the guest nor its VMM can read a patch. */
#include "kernel.h"

static u64 compute_text_checksum(const char *start)
{
	u64 checksum = 0;

	for (long i = 0; i < (text_end - text_start) / 8; i++)
		checksum = checksum * 31 + READ_ONCE(((u64 *)start)[i]);
	return checksum;
}

static u64 read_through_vmm(const void *address)
{
	send_request("peek %lx", virt_to_phys(address));
	return read_response();
}

void test_main(void)
{
	const u64 checksum = compute_text_checksum(text_start);
	const u64 sysret_bytes = *(u64 *)sysret_site, iret_bytes = *(u64 *)(iret_site - 4);
	const char *immediate = (char *)patchable_function + 1;
	u64 site_count;

	finish_boot();
	oracle_watch(true);
	call_user(user_run_system_calls, 100);
	site_count = read_stat("epti_patched_sites");
	report((site_count >= 2) == are_trampolines_expected(), "%lu sites are patched",
	       site_count);

	report(compute_text_checksum(text_start) == checksum,
	       "the checksum of kernel text is unchanged");
	report(compute_text_checksum(phys_to_virt(LOAD_ADDRESS)) == checksum,
	       "the checksum of its direct map alias is unchanged");
	report(read_through_vmm(sysret_site) == sysret_bytes &&
	       read_through_vmm(iret_site - 4) == iret_bytes,
	       "guest RAM contains no patch");
	report(rdmsr(MSR_LSTAR) == (u64)syscall_entry, "MSR_LSTAR reads as written");
	report(rdmsr(MSR_SYSENTER_EIP) == (u64)probe_sysenter_entry,
	       "MSR_SYSENTER_EIP reads as written");

	poke_text(immediate, 2);
	report(READ_ONCE(*immediate) == 2, "a write next to an exit site reads back");
	report(patchable_function() == 2, "the modified instruction executes");
	report(call_user(user_run_system_calls, 100) == 100, "the exit still works");

	report_checked_returns();
	report_protected_state();
}
