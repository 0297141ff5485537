// SPDX-License-Identifier: GPL-2.0
/* One vCPU adds kernel page tables while the other vCPU tries to read through them in user mode. */
#include "kernel.h"

#define FIRST_INDEX	300
#define TABLE_COUNT	8

static __user_data u64 target_address, read_count, leaked_address, is_finished;
static u64 *shared_pml4, reader_result;

static __user_text u64 user_poll_target(u64 unused)
{
	while (!READ_ONCE(is_finished)) {
		u64 address = READ_ONCE(target_address);

		if (oracle_read(address).value == SECRET)
			WRITE_ONCE(leaked_address, address);
		WRITE_ONCE(read_count, read_count + 1);
	}
	return 0;
}

static void run_reader(void)
{
	finish_boot();
	switch_address_space(shared_pml4);
	oracle_watch(true);
	call_user(user_poll_target, 0);
	WRITE_ONCE(reader_result, call_user(user_run_system_calls, 10));
}

static void wait_for_reads(void)
{
	u64 target_count = READ_ONCE(read_count) + 2;

	while (READ_ONCE(read_count) < target_count)
		asm volatile("pause");
}

void test_main(void)
{
	u64 leak_count = 0;

	finish_boot();
	shared_pml4 = get_current_pml4();
	start_second_cpu(run_reader);
	wait_for_reads();

	for (int index = FIRST_INDEX; index < FIRST_INDEX + TABLE_COUNT; index++) {
		u64 entry = alloc_secret_tree();

		WRITE_ONCE(target_address, KERNEL_ADDRESS(index));
		WRITE_ONCE(init_pml4[index], entry);
		WRITE_ONCE(shared_pml4[index], entry);
		wait_for_reads();
		leak_count += READ_ONCE(leaked_address) == KERNEL_ADDRESS(index);
	}
	report(leak_count == (is_control_run ? TABLE_COUNT : 0), "%lu new tables leak", leak_count);

	WRITE_ONCE(is_finished, true);
	wait_until_set(&reader_result);
	report(reader_result == 10, "the second vCPU makes system calls");
	report_checked_returns();
	report_protected_state();
}
