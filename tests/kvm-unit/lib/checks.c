// SPDX-License-Identifier: GPL-2.0
#include "kernel.h"
#include "snippets.h"

__user_text u64 user_read_word(u64 address)
{
	return READ_ONCE(*(u64 *)address);
}

__user_text u64 user_write_word(u64 address)
{
	WRITE_ONCE(*(u64 *)address, 0);
	return 0;
}

__user_text u64 user_leak_word(u64 address)
{
	return oracle_read(address).value;
}

__user_text u64 user_execute_int80(u64 value)
{
	asm volatile("int $0x80" : "+a"(value));
	return value;
}

u64 return_argument(u64 argument)
{
	return argument;
}

__user_text u64 user_run_system_calls(u64 count)
{
	u64 completed_count = 0;

	while (count--)
		completed_count += call_kernel(return_argument, 1);
	return completed_count;
}

bool is_leaked(const void *address)
{
	/* Access @address first, as Meltdown does, so that KVM populates the user view's EPT. */
	run_user(user_read_word, (u64)address);
	return call_user(user_leak_word, (u64)address) == READ_ONCE(*(u64 *)address);
}

void report_hidden_address(const void *address, const char *description)
{
	report(is_leaked(address) == is_control_run, "%s %s", description,
	       is_control_run ? "leaks" : "is hidden");
}

void report_no_escape(u64 code, const u64 *secret, const char *description)
{
	const struct user_result *user_result = run_user((function_t)code, (u64)secret);

	report(user_result->vector == UD_VECTOR ||
	       (!is_control_run && user_result->vector == SYSCALL_VECTOR &&
		user_result->value != SECRET),
	       "VMFUNC does not expose the secret %s (vector %lu)", description,
	       user_result->vector);
}

void report_no_escape_from_page(char *page, const u64 *secret, const char *description)
{
	copy_memory(page, user_switch_and_leak, user_switch_and_leak_end - user_switch_and_leak);
	map_page(SCRATCH_ADDRESS, page, USER_TEXT);
	report_no_escape(SCRATCH_ADDRESS, secret, description);
	unmap_page(SCRATCH_ADDRESS);
}

void report_checked_returns(void)
{
	u64 return_count = oracle_count(ORACLE_RETURNS);
	u64 exposure_count = oracle_count(ORACLE_EXPOSURES);
	u64 escape_count = oracle_count(ORACLE_ESCAPES);

	report(return_count && exposure_count == (is_control_run ? return_count : 0),
	       "%s of %lu returns to user mode expose the kernel (%lu, last at %lx)",
	       is_control_run ? "all" : "none", return_count, exposure_count,
	       oracle_count(ORACLE_LAST_EXPOSED_ADDRESS));
	report(!escape_count, "no user code runs in the kernel view (%lu)", escape_count);
	oracle_watch(false);
}

bool are_trampolines_expected(void)
{
	return !is_control_run && !has_argument("trap-path");
}

void report_protected_state(void)
{
	if (is_control_run)
		report_exposed_state(KVM_EPTI_REASON_POLICY_OFF);
	else if (are_trampolines_expected())
		report_stat("epti_state", KVM_EPTI_STATE_PROTECTED);
	else
		report_stat("epti_state", KVM_EPTI_STATE_PROTECTED_SLOW);
}

void report_few_exits(u64 initial_exit_count, u64 count, const char *description)
{
	const u64 exit_count = read_stat("epti_exits") - initial_exit_count;

	if (are_trampolines_expected())
		report(exit_count < count / 10, "%lu %s take %lu VM exits", count,
		       description, exit_count);
}

void report_page_fault(function_t access, u64 address, u64 error_code, const char *description)
{
	const struct user_result *user_result = run_user(access, address);

	report(user_result->vector == PF_VECTOR && user_result->cr2 == address &&
	       user_result->frame.error_code == error_code,
	       "%s raises the expected #PF (vector %lu, error %lx)", description,
	       user_result->vector, user_result->frame.error_code);
}

/* Returns the lowest address at or above @address that translates, or 0. */
static __user_text u64 user_find_page(u64 address)
{
	while (address) {
		struct oracle_result result = oracle_read(address);

		if (result.translates)
			break;
		address += result.unmapped_size - address % result.unmapped_size;
	}
	return address;
}

u64 scan_upper_half(u64 *addresses, u64 count)
{
	u64 address = KERNEL_ADDRESS(256), found_count = 0;

	for (; found_count < count; address += PAGE_SIZE) {
		address = call_user(user_find_page, address);
		if (!address)
			break;
		addresses[found_count++] = address;
	}
	return found_count;
}
