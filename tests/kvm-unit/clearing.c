// SPDX-License-Identifier: GPL-2.0
/*
 * Each return to user mode of a kernel with KPTI and no VERW clears the CPU buffers, with no
 * VM exit. With the argument "uncleared", the MDS policy is off, and no return clears them.
 */
#include <stddef.h>

#include "probes.h"
#include "snippets.h"

#define CALL_COUNT		200
#define REBUILD_DELAY_MS	20

/* The oracle permits kernel accesses to the GDT's page, like KPTI's entry stack, after VERW. */
#define GDT_PAGE_END	(cpus[0].main_stack)

static __user_data u64 nmi_count;
static u64 unpatched_cr3, fault_address, fault_error_code;
static bool expects_clearing;

/* Neither branch is taken: only the code that EPTI can reach matters. */
asm(".pushsection .text\n"
"calling_syscall_entry:\n"
"	cmp	%rax, %rax\n"
"	je	reloading_syscall_entry\n"
"	call	1f\n"
"	ud2\n"
"1:	nop\n"
"	verw	gdt_template(%rip)\n"
"	ret\n"
"unknown_syscall_entry:\n"
"	cmp	%rax, %rax\n"
"	je	reloading_syscall_entry\n"
"	swapgs\n"
"	nop\n"
"	sysexitl\n"
"	.popsection");

static void report_mds_state(enum kvm_epti_state state, enum kvm_epti_reason reason)
{
	report_stat("epti_mds_state", state);
	report_stat("epti_mds_reason", reason);
}

static void report_cleared_returns(const char *description)
{
	const u64 return_count = oracle_count(ORACLE_RETURNS);
	const u64 uncleared_count = oracle_count(ORACLE_UNCLEARED);

	report(return_count && (expects_clearing ? !uncleared_count : uncleared_count),
	       "%lu of %lu returns are uncleared (last at %lx): %s", uncleared_count, return_count,
	       oracle_count(ORACLE_LAST_UNCLEARED_ADDRESS), description);
	oracle_watch(true);
}

static void test_system_calls(const char *description)
{
	u64 exit_count;

	call_user(user_run_system_calls, 1);
	exit_count = read_stat("epti_exits");
	call_user(user_run_system_calls, CALL_COUNT);
	report_few_exits(exit_count, CALL_COUNT, "system calls");
	report_cleared_returns(description);
}

static void count_nmi(struct frame *frame)
{
	WRITE_ONCE(nmi_count, 1);
}

static __user_text u64 user_wait_for_nmi(u64 unused)
{
	wait_until_set(&nmi_count);
	return 0;
}

/* The handler's IRET reads the IST stack after the site's VERW. */
static void test_nmi(void)
{
	route_pit_to_nmi(count_nmi);
	schedule_nmi();
	call_user(user_wait_for_nmi, 0);
	report_cleared_returns("an NMI");
}

static void rewrite_patched_page(void)
{
	poke_text((char *)patchable_function + 1, 2);
}

static void test_patched_text(void)
{
	report(READ_ONCE(*sysret_site) == 0x0f, "a read returns the original SWAPGS");
	run_with_direct_map(rewrite_patched_page);
	report(patchable_function() == 2, "a write to the patched page takes effect");
	call_user(user_run_system_calls, 1);
	if (expects_clearing)
		report_mds_state(KVM_EPTI_STATE_PROTECTED_SLOW, KVM_EPTI_REASON_LAYOUT_CHANGED);
	sleep_ms(REBUILD_DELAY_MS);
	test_system_calls("after a write to the patched page");
}

/* Builds page tables that map the kernel through another L3 table. */
static void build_tables_without_stubs(void)
{
	u64 *pml4 = create_address_space(), *l3 = alloc_page();

	l3[510] = ((u64 *)phys_to_virt(pml4[511]))[510];
	pml4[511] = virt_to_phys(l3) | TABLE;
	pml4[PML4_INDEX(DIRECT_MAP)] = 0;
	unpatched_cr3 = virt_to_phys(pml4);
}

static void test_tables_without_stubs(void)
{
	const u64 cr3 = read_cr(3), initial_bypass_count = read_stat("epti_bypasses");

	run_with_direct_map(build_tables_without_stubs);
	write_cr(3, unpatched_cr3);
	write_cr(4, read_cr(4) & ~CR4_PGE);
	report(call_user(user_run_system_calls, CALL_COUNT) == CALL_COUNT,
	       "system calls work on page tables that lack the stubs");
	report(run_probe(&sysexit_probe, 0, 0), "SYSEXIT works on them");
	report_cleared_returns("without the stubs");
	report((read_stat("epti_bypasses") - initial_bypass_count > CALL_COUNT) == expects_clearing,
	       "each of them bypasses the patches, if there are any");
	write_cr(3, cr3);
}

static void return_from_fetch_fault(struct frame *frame)
{
	fault_address = read_cr(2);
	fault_error_code = frame->error_code;
	frame->ip = (u64)patchable_function;
}

static void test_kernel_fetch_fault(void)
{
	handlers[PF_VECTOR] = return_from_fetch_fault;
	((void (*)(void))MODULE_BASE)();
	handlers[PF_VECTOR] = NULL;
	report(fault_address == MODULE_BASE && fault_error_code == PF_FETCH,
	       "a kernel fetch raises its #PF (address %lx, error %lx)", fault_address,
	       fault_error_code);
}

static void test_patched_kernel(void)
{
	expects_clearing = !has_argument("uncleared");
	set_kernel_stack(GDT_PAGE_END);
	oracle_watch(true);
	read_stat("epti_exits");
	test_system_calls("the first system calls");
	if (expects_clearing)
		report_mds_state(KVM_EPTI_STATE_PROTECTED, KVM_EPTI_REASON_NONE);
	else
		report_mds_state(KVM_EPTI_STATE_EXPOSED, KVM_EPTI_REASON_POLICY_OFF);

	for (const struct probe *probe = probes; probe < probes + PROBE_COUNT; probe++) {
		report(run_probe(probe, 0, 0), "%s preserves the registers", probe->name);
		report_cleared_returns(probe->name);
	}
	report(run_user((function_t)user_switch_and_leak, 0)->vector == UD_VECTOR,
	       "VMFUNC raises #UD");
	test_nmi();
	wrmsr(MSR_SYSENTER_EIP, (u64)probe_sysexit_entry);
	test_patched_text();
	test_kernel_fetch_fault();
	test_tables_without_stubs();
}

void test_main(void)
{
	bool calls_verw = has_argument("calls-verw"),
	     has_unknown_exit = has_argument("unknown-exit");

	boot_without_direct_map(calls_verw ? calling_syscall_entry :
				has_unknown_exit ? unknown_syscall_entry : reloading_syscall_entry);
	if (calls_verw || has_unknown_exit)
		call_user(user_run_system_calls, 1);

	if (calls_verw)
		report_mds_state(KVM_EPTI_STATE_NOT_NEEDED, KVM_EPTI_REASON_GUEST_CLEARS);
	else if (!has_unknown_exit)
		test_patched_kernel();
	else if (has_argument("trap-path"))
		report_mds_state(KVM_EPTI_STATE_PROTECTED_SLOW, KVM_EPTI_REASON_GUEST_SWITCHES_CR3);
	else
		report_mds_state(KVM_EPTI_STATE_EXPOSED, KVM_EPTI_REASON_GUEST_KPTI);

	if (!has_argument("trap-path"))
		report_kpti_state();
}
