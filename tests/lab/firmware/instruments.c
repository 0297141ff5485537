// SPDX-License-Identifier: GPL-2.0
/* Tests of the checks at returns to user mode, and of event injection at a given instruction. */
#include "hypervisor.h"

#define PREEMPTION_TIMER	BIT(6)
#define PREEMPTION_TIMER_VALUE	0x482e

static void run_user_code(int view)
{
	vmcs_write(EPT_POINTER, eptps[view]);
	set_cpl(3);
	CHECK(run_guest(guest_nops, 0), EXIT_VMCALL);
	set_cpl(0);
}

static void check_return(int view, u64 expected_exposures, u64 expected_escapes)
{
	call_oracle_in_guest(ORACLE_OP_WATCH, true, 0);
	run_user_code(view);
	CHECK(oracle_count(ORACLE_RETURNS), 1);
	CHECK(oracle_count(ORACLE_EXPOSURES), expected_exposures);
	CHECK(oracle_count(ORACLE_ESCAPES), expected_escapes);
}

SCENARIO(watch_counts)
{
	check_return(0, 1, 1);
	check_return(1, 1, 0);
	CHECK(oracle_count(ORACLE_LAST_EXPOSED_ADDRESS), UPPER_HALF_BASE);

	/* The L3 table is unmapped in view 1, but its translations are not flushed yet. */
	run_guest(guest_read, (void *)UPPER_HALF_BASE);
	ept_map(1, kernel_l3, 0, 0);
	check_return(1, 1, 0);
	flush_view(1);
	check_return(1, 0, 0);
}

SCENARIO(watch_allow_list)
{
	kernel_l1[0] |= PTE_USER;
	kernel_l1[1] = (u64)gdt | PTE_KERNEL;
	vmcs_write(GUEST_GDTR_BASE, UPPER_HALF_BASE + PAGE_SIZE);
	kernel_l1[2] = (u64)idt | PTE_KERNEL;
	ept_map(1, idt, page_b, EPT_R);
	check_return(1, 0, 0);
}

/*
 * The guest reads a kernel page, clears the CPU buffers, reads @last_address, and
 * executes a VERW with a register operand, which does not clear the buffers.
 */
static u64 count_uncleared_returns(const void *last_address)
{
	call_oracle_in_guest(ORACLE_OP_WATCH, true, 0);
	regs.si = (u64)last_address;
	CHECK(run_guest(guest_read_and_clear, (void *)UPPER_HALF_BASE), EXIT_VMCALL);
	run_user_code(0);
	return oracle_count(ORACLE_UNCLEARED);
}

SCENARIO(verw_clears)
{
	CHECK(count_uncleared_returns(page_b), 0);
	CHECK(oracle_count(ORACLE_CLEARS), 1);
	CHECK(count_uncleared_returns((void *)UPPER_HALF_BASE), 1);
	CHECK(oracle_count(ORACLE_LAST_UNCLEARED_ADDRESS), UPPER_HALF_BASE);

	asm volatile("verw %0" : : "m"(*page_b) : "cc");
	run_user_code(0);
	CHECK(oracle_count(ORACLE_RETURNS), 2);
	CHECK(oracle_count(ORACLE_UNCLEARED), 1);
	CHECK(oracle_count(ORACLE_CLEARS), 1);
}

SCENARIO(verw_without_microcode)
{
	CHECK(count_uncleared_returns(page_b), 1);
}

SCENARIO(return_hidden)
{
	ept_map(1, kernel_l3, 0, 0);
	run_user_code(1);
}

SCENARIO(return_exposed)
{
	run_user_code(1);
}

SCENARIO(return_in_kernel_view)
{
	pml4[256] = 0;
	run_user_code(0);
}

SCENARIO(debug_trap_at_instruction)
{
	vmcs_write(EXCEPTION_BITMAP, BIT(1));
	for (int step_count = 0; step_count < 4; step_count++) {
		call_oracle_in_guest(ORACLE_OP_ARM, ORACLE_DEBUG_TRAP, step_count);
		CHECK(vmcs_read(EXIT_REASON), EXIT_EXCEPTION);
		CHECK(vmcs_read(GUEST_RIP), guest_nops + step_count);
		CHECK(oracle_disarm().rip, guest_nops + step_count);
	}
}

static void stall_guest(enum oracle_action action)
{
	vmcs_set_bits(PIN_CONTROLS, PREEMPTION_TIMER);
	vmcs_write(PREEMPTION_TIMER_VALUE, 100000);
	call_oracle_in_guest(ORACLE_OP_ARM, action, 3);
	CHECK(resume_guest(), EXIT_PREEMPTION_TIMER);
	CHECK(vmcs_read(GUEST_RIP), guest_nops + 3);
	CHECK(oracle_is_waiting_for_host(), action == ORACLE_HOLD_FOR_HOST);
}

SCENARIO(hold_for_event)
{
	stall_guest(ORACLE_HOLD_FOR_EVENT);
	vmcs_write(ENTRY_EVENT, EVENT_NMI);
	CHECK(resume_guest(), EXIT_VMCALL);
	CHECK(*(u64 *)vmcs_read(GUEST_RSP), guest_nops + 3);
	CHECK(oracle_disarm().rip, guest_nops + 3);
}

SCENARIO(hold_for_host)
{
	stall_guest(ORACLE_HOLD_FOR_HOST);
	oracle_release(42);
	CHECK(resume_guest(), EXIT_VMCALL);
	CHECK(oracle_disarm().host_reply, 42);
}

SCENARIO(hold_times_out)
{
	call_oracle_in_guest(ORACLE_OP_ARM, ORACLE_HOLD_FOR_HOST, 3);
	CHECK(vmcs_read(EXIT_REASON), EXIT_VMCALL);
	CHECK(oracle_disarm().rip, 0);
}
