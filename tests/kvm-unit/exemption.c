// SPDX-License-Identifier: GPL-2.0
/*
 * A process with the credential runs without view switches, and every other one stays
 * isolated. With the argument "denied", the credential has no effect.
 */
#include <stddef.h>

#include "probes.h"
#include "snippets.h"

#define TSC_KHZ			400000
#define TIMEOUT_MS		100
/* After this time, KVM's rate limits allow a whole burst again. */
#define IDLE_MS			800

#define SWITCH_COUNT		200
#define MANY_PROCESSES		16
/* KVM's limit on the VM exits of exemption */
#define EXIT_BURST		128
#define EXIT_INTERVAL_TICKS	(TSC_KHZ * 400 / 1000)

struct process {
	u64 *pml4;
	u64 pcid;
	uint16_t allowed_ports;
};

static struct process exempt[MANY_PROCESSES], isolated;
static u64 *secret;
static void (*requested_function)(void);
static u64 nmi_count;

static void set_allowed_ports(uint16_t allowed_ports)
{
	uint16_t denied_ports = ~allowed_ports;

	copy_memory(&cpus[0].tss.io_bitmap[KVM_EPTI_EXEMPT_PORT_BASE / 8], &denied_ports,
		    sizeof(denied_ports));
}

/* As in Linux, the bitmap changes after CR3. */
static void switch_process(const struct process *process)
{
	write_cr(3, virt_to_phys(process->pml4) | process->pcid | CR3_NO_FLUSH);
	set_allowed_ports(process->allowed_ports);
}

static __user_text u64 user_is_exempt(u64 unused)
{
	uint32_t ax = KVM_EPTI_CPUID_LEAF, bx, cx = 0, dx;

	asm volatile("cpuid" : "+a"(ax), "=b"(bx), "+c"(cx), "=d"(dx));
	return dx == KVM_EPTI_CPUID_LEAF && (bx & KVM_EPTI_CPUID_IS_EXEMPT);
}

static __user_text u64 user_vmfunc(u64 index)
{
	asm volatile("vmfunc" : : "a"(0), "c"(index));
	return 0;
}

/* Returns whether the current process's exemption has become @expected within TIMEOUT_MS. */
static bool wait_for_exemption(bool expected)
{
	for (int elapsed_ms = 0; elapsed_ms < TIMEOUT_MS; elapsed_ms++) {
		if (call_user(user_is_exempt, 0) == expected)
			return true;
		sleep_ms(1);
	}
	return false;
}

/* Runs the @count @processes in turn, and returns the number of EPTI's VM exits. */
static u64 run_in_turn(const struct process *processes, u64 count, u64 switch_count)
{
	u64 exit_count = read_stat("epti_exits");

	for (u64 i = 0; i < switch_count; i++) {
		switch_process(&processes[i % count]);
		call_user(user_run_system_calls, 2);
	}
	return read_stat("epti_exits") - exit_count;
}

static bool is_cached(const struct process *process)
{
	send_request("listed exempt 0x%lx", virt_to_phys(process->pml4));
	return read_response();
}

/* Makes the first two exempt processes CR3 targets, and leaves the vCPU in the exempt view. */
static void warm_up(void)
{
	sleep_ms(IDLE_MS);
	switch_process(&exempt[0]);
	wait_for_exemption(true);
	run_in_turn(exempt, 2, SWITCH_COUNT);
	report(is_cached(&exempt[0]) && is_cached(&exempt[1]) && wait_for_exemption(true),
	       "two exempt processes are cached");
}

static void test_other_bitmaps(void)
{
	static const uint16_t port_masks[] = {
		0, 0xffff, KVM_EPTI_EXEMPT_PORT_MASK | 1, KVM_EPTI_EXEMPT_PORT_MASK & 0xff,
	};

	switch_process(&isolated);
	for (u64 i = 0; i < ARRAY_SIZE(port_masks); i++) {
		set_allowed_ports(port_masks[i]);
		report(!wait_for_exemption(true), "the ports %lx exempt no process",
		       (u64)port_masks[i]);
	}

	/* Linux leaves the previous task's bits in the TSS. */
	set_allowed_ports(KVM_EPTI_EXEMPT_PORT_MASK);
	cpus[0].tss.io_bitmap_offset = sizeof(struct tss);
	report(!wait_for_exemption(true), "a stale bitmap exempts no process");
	set_allowed_ports(0);
	cpus[0].tss.io_bitmap_offset = offsetof(struct tss, io_bitmap);

	report_hidden_address(secret, "the secret");
	report_stat("epti_exemptions", KVM_EPTI_EXEMPTIONS_ALLOW);
}

static void test_exempt_process(void)
{
	u64 clear_count, invalid_opcode_count = 0;

	switch_process(&exempt[0]);
	report(wait_for_exemption(true), "the credential exempts a process");
	report_stat("epti_exemptions", KVM_EPTI_EXEMPTIONS_IN_USE);
	send_request("listed translates all exempt-processes");
	report(read_response(), "the audit shows the exemption");
	/* The kernel's own access makes KVM map the secret in the exempt view. */
	report(READ_ONCE(*secret) && is_leaked(secret), "an exempt process can read the secret");

	clear_count = oracle_count(ORACLE_CLEARS);
	for (u64 i = 0; i < PROBE_COUNT; i++)
		report(run_probe(&probes[i], 0, 0), "%s preserves the registers", probes[i].name);
	report(oracle_count(ORACLE_CLEARS) == clear_count, "no return has a VERW");

	for (u64 index = 0; index <= 512; index++)
		invalid_opcode_count += run_user(user_vmfunc, index)->vector == UD_VECTOR;
	report(invalid_opcode_count == 513, "VMFUNC raises #UD for every index");
}

static void test_switches(void)
{
	u64 exit_count, entry_count;

	warm_up();
	exit_count = run_in_turn(exempt, 2, SWITCH_COUNT);
	report(!exit_count && call_user(user_is_exempt, 0),
	       "switches between exempt processes take no VM exit (%lu)", exit_count);

	switch_process(&isolated);
	report_hidden_address(secret, "after an exempt process, the secret");
	report_no_escape((u64)user_switch_and_leak, secret, "after an exempt process");
	for (u64 index = 2; index <= 512; index++) {
		if (run_user(user_vmfunc, index)->vector != UD_VECTOR)
			report(false, "VMFUNC index %lu is unused", index);
	}

	sleep_ms(TIMEOUT_MS);
	entry_count = read_stat("epti_exempt_entries");
	run_in_turn((struct process[]){ exempt[0], isolated }, 2, 20);
	report(read_stat("epti_exempt_entries") - entry_count >= 9,
	       "infrequent switches from an isolated process resume the exemption");
}

static void count_nmi(struct frame *frame)
{
	nmi_count++;
	schedule_nmi();
}

static void report_bounded_exits(const struct process *processes, u64 count,
				 const char *description)
{
	u64 start_time = __builtin_ia32_rdtsc();
	u64 exit_count = run_in_turn(processes, count, 10 * SWITCH_COUNT);
	u64 limit = EXIT_BURST + (__builtin_ia32_rdtsc() - start_time) / EXIT_INTERVAL_TICKS;

	/* KVM's clock advances by jiffies, and other causes add a few exits. */
	report(exit_count <= limit + 32, "%s take %lu VM exits, with a limit of %lu", description,
	       exit_count, limit);
}

static void test_rate_limit(void)
{
	report_bounded_exits((struct process[]){ exempt[0], isolated }, 2, "alternating processes");
	report_bounded_exits(exempt, MANY_PROCESSES, "many exempt processes");

	route_pit_to_nmi(count_nmi);
	schedule_nmi();
	while (READ_ONCE(nmi_count) < 10)
		run_in_turn((struct process[]){ exempt[0], exempt[1], isolated }, 3, SWITCH_COUNT);
	wrmsr(MSR_APIC_LVT0, BIT(16));
}

/* Frees and reallocates the PML4 of exempt[0], which ends with the same content. */
static void reuse_pml4(void)
{
	u64 *pml4 = exempt[0].pml4;
	u64 entry = pml4[0];

	WRITE_ONCE(pml4[0], 0);
	WRITE_ONCE(pml4[0], entry);
}

/* Runs each function that run_on_second_cpu() requests. */
static void serve_requests(void)
{
	finish_boot();
	call_user(user_run_system_calls, 1);
	for (;;) {
		while (!READ_ONCE(requested_function))
			asm volatile("sti; hlt; cli");
		requested_function();
		WRITE_ONCE(requested_function, NULL);
	}
}

static void run_on_second_cpu(void (*function)(void))
{
	WRITE_ONCE(requested_function, function);
	send_ipi(1, TIMER_VECTOR);
	while (READ_ONCE(requested_function))
		asm volatile("pause");
}

/* The vCPU is in the exempt view, with exempt[1] loaded. */
static void report_isolated_after_reuse(const char *description)
{
	switch_process(&(struct process){ exempt[0].pml4, exempt[0].pcid });
	report(call_user(user_leak_word, (u64)secret) != SECRET && !is_cached(&exempt[0]),
	       "a process is isolated on a PML4 and PCID that %s has reused", description);
}

static void test_pml4_reuse(void)
{
	warm_up();
	reuse_pml4();
	report_isolated_after_reuse("this vCPU");

	start_second_cpu(serve_requests);
	warm_up();
	run_on_second_cpu(reuse_pml4);
	report_isolated_after_reuse("another vCPU");
}

/* The kernel's writes in the exempt view must reach the other views. */
static void test_write_tracking(void)
{
	const u64 index = 300, entry = alloc_secret_tree();
	char *module_page;

	switch_process(&isolated);
	module_page = load_module(MODULE_BASE);

	warm_up();
	WRITE_ONCE(init_pml4[index], entry);
	unmap_page(MODULE_BASE);
	isolated.pml4[index] = entry;

	switch_process(&isolated);
	report_hidden_address((void *)KERNEL_ADDRESS(index), "a table from the exempt view");
	report_no_escape_from_page(module_page, secret, "from a module unloaded in the exempt view");
}

/* The second CPU's TSS has no I/O bitmap. */
static void run_without_credential(void)
{
	switch_address_space(exempt[0].pml4);
	call_user(user_is_exempt, 0);
	switch_address_space(isolated.pml4);
}

static void test_dropped_credential(void)
{
	warm_up();
	run_on_second_cpu(run_without_credential);
	report(!is_cached(&exempt[0]), "a drop of the credential on another vCPU revokes a target");

	warm_up();
	set_allowed_ports(0);
	report(wait_for_exemption(false) && !is_cached(&exempt[1]) && !is_leaked(secret),
	       "a process that drops the credential is isolated");
}

static void test_denied(void)
{
	switch_process(&exempt[0]);
	report(!wait_for_exemption(true), "the credential exempts no process");
	report_hidden_address(secret, "the secret");
	run_in_turn(exempt, 2, SWITCH_COUNT);
	report(!run_in_turn(exempt, 2, SWITCH_COUNT), "switches take no VM exit");
	report_stat("epti_exemptions", KVM_EPTI_EXEMPTIONS_DENY);
	report_checked_returns();
}

void test_main(void)
{
	write_cr(4, read_cr(4) | CR4_PCIDE);
	finish_boot();
	cpus[0].tss.io_bitmap_offset = offsetof(struct tss, io_bitmap);
	secret = alloc_secret_page();
	isolated = (struct process){ create_address_space(), 1 };
	for (u64 i = 0; i < MANY_PROCESSES; i++)
		exempt[i] = (struct process){ create_address_space(), 2 + i,
					      KVM_EPTI_EXEMPT_PORT_MASK };

	oracle_watch(true);
	if (has_argument("denied")) {
		test_denied();
		return;
	}

	test_other_bitmaps();
	test_exempt_process();
	test_switches();
	test_rate_limit();
	test_pml4_reuse();
	test_write_tracking();
	report_checked_returns();
	test_dropped_credential();
	report_protected_state();
}
