// SPDX-License-Identifier: GPL-2.0
/* Invariant 3: a kernel that EPTI cannot patch uses the trap path, and stays hidden. */
#include "probes.h"
#include "snippets.h"

#define RETURN_LENGTH	3
#define CS_PREFIX	0x2e
#define UNUSED_VECTOR	0x90
#define MAX_CR3_TRAPS	256
#define LOADS_PER_VECTOR 4
#define RING_1_VECTOR	0x71
#define IRET_FRAME_SIZE	40

/* EPTI retries at least every four seconds. */
#define TIMEOUT_MS		5000
#define POLL_INTERVAL_MS	20

/* The virtual address range of EPTI's stubs */
#define STUB_GIB	(KERNEL_MAP - BIT(30))

static u64 *secret;

static void report_reason(enum kvm_epti_reason reason)
{
	if (is_control_run) {
		report_protected_state();
		return;
	}
	report_stat("epti_state",
		    reason ? KVM_EPTI_STATE_PROTECTED_SLOW : KVM_EPTI_STATE_PROTECTED);
	report_stat("epti_reason", reason);
}

static void report_steady_state(enum kvm_epti_reason reason, const char *description)
{
	u64 pass_count = 0;

	for (int elapsed_ms = 0; elapsed_ms < TIMEOUT_MS; elapsed_ms += POLL_INTERVAL_MS) {
		call_user(user_run_system_calls, 1);
		if (is_control_run || read_stat("epti_reason") == reason)
			break;
		sleep_ms(POLL_INTERVAL_MS);
	}
	report_reason(reason);

	for (int i = 0; i < PROBE_COUNT; i++)
		pass_count += run_probe(&probes[i], 0, 0);
	report(pass_count == PROBE_COUNT, "every kernel entry path works %s", description);
	report_hidden_address(secret, "the secret");
}

static __user_text u64 user_interrupt_to_ring_1(u64 unused)
{
	u64 handler_rsp;

	asm volatile("int %1" : "=a"(handler_rsp) : "i"(RING_1_VECTOR) : "memory");
	return handler_rsp;
}

/* A stub would run in ring 1, and move the frame to RSP0. */
static void test_gate_to_ring_1(void)
{
	const u64 stack_top = (u64)alloc_page() + PAGE_SIZE;

	cpus[0].tss.rsp1 = stack_top;
	set_gate(&idt[2 * RING_1_VECTOR], interrupt_entry, RING_1_CS, USER_GATE, 0);
	report_steady_state(KVM_EPTI_REASON_NONE, "with a gate to ring 1");
	report(call_user(user_interrupt_to_ring_1, 0) == stack_top - IRET_FRAME_SIZE,
	       "an interrupt enters ring 1 on RSP1");
}

/* The CPU ignores the prefix, but the scanner rejects a return instruction that has one. */
static void insert_cs_prefix(char *instruction)
{
	for (int i = RETURN_LENGTH; i--;)
		poke_text(instruction + i + 1, READ_ONCE(instruction[i]));
	poke_text(instruction, CS_PREFIX);
}

static void test_occupied_address(void)
{
	u64 *entry = (u64 *)phys_to_virt(init_pml4[511]) + (STUB_GIB >> 30 & 511);

	WRITE_ONCE(*entry, *(u64 *)phys_to_virt(alloc_secret_tree()));
	flush_page(STUB_GIB);
	report_reason(KVM_EPTI_REASON_LAYOUT_CHANGED);
	report_steady_state(KVM_EPTI_REASON_UNFAMILIAR_KERNEL,
			    "with the stub address range occupied");
	report_hidden_address((void *)STUB_GIB, "the kernel page in the stub range");

	WRITE_ONCE(*entry, 0);
	flush_page(STUB_GIB);
	report_steady_state(KVM_EPTI_REASON_NONE, "after the stub address range is freed");
}

static void test_unknown_exits(void)
{
	insert_cs_prefix(sysret_site + SWAPGS_LENGTH);
	report_reason(KVM_EPTI_REASON_LAYOUT_CHANGED);
	report_steady_state(KVM_EPTI_REASON_UNFAMILIAR_KERNEL, "with one unknown exit");
	report_stat("epti_patched_sites", is_control_run ? 0 : 2);

	insert_cs_prefix(sysretl_site + SWAPGS_LENGTH);
	insert_cs_prefix(iret_site);
	report_steady_state(KVM_EPTI_REASON_UNFAMILIAR_KERNEL, "with no known exit");
	report_stat("epti_patched_sites", 0);
}

/*
 * Entry code that loads CR3 can return to user mode on tables that are not in init_pml4.
 * This test adds more CR3 loads than EPTI can trap.
 */
static void test_late_cr3_load(void)
{
	/* LOADS_PER_VECTOR times "mov %rax, %cr3", then INT3 */
	static const char cr3_load_code[] = {
		0x0f, 0x22, 0xd8, 0x0f, 0x22, 0xd8, 0x0f, 0x22, 0xd8, 0x0f, 0x22, 0xd8, 0xcc,
	};
	const u64 last_vector = UNUSED_VECTOR + MAX_CR3_TRAPS / LOADS_PER_VECTOR;

	report_stat("epti_tracking",
		    is_control_run ? KVM_EPTI_TRACKING_NONE : KVM_EPTI_TRACKING_ROOT);
	for (u64 vector = UNUSED_VECTOR; vector <= last_vector; vector++) {
		for (u64 i = 0; i < sizeof(cr3_load_code); i++)
			poke_text(vector_entries + vector * VECTOR_ENTRY_SIZE + i,
				  cr3_load_code[i]);
	}
	report_steady_state(KVM_EPTI_REASON_GUEST_SWITCHES_CR3, "with a load of CR3");
	report_stat("epti_tracking",
		    is_control_run ? KVM_EPTI_TRACKING_NONE : KVM_EPTI_TRACKING_CR3_TARGET);
}

void test_main(void)
{
	finish_boot();
	oracle_watch(true);
	secret = alloc_secret_page();
	test_gate_to_ring_1();
	test_occupied_address();
	test_unknown_exits();
	test_late_cr3_load();
	report_checked_returns();
}
