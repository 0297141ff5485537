// SPDX-License-Identifier: GPL-2.0
/*
 * Tests of the stub builder.  run_entry() and run_exit() check registers, views and
 * offsets, so each test adds only the checks that are specific to its stub.
 */
#include "run_stubs.h"
#include "unit.h"

#define HANDLER		(TEXT + 0x1234)
#define ALL_EXCEPT_RSP	(0xffff & ~BIT(RSP))

static struct cpu run_entry_stub(enum epti_stub_kind kind)
{
	return run_entry(kind, STUBS, HANDLER, kind == EPTI_STUB_SYSCALL ? AREA_ALIAS :
			 ENTRY_AREA, KERNEL_STACK);
}

static struct cpu run_exit_stub_with_frame(struct epti_site site, u16 cs, u16 ss)
{
	struct cpu initial_cpu = make_cpu_at_site(&site, ENTRY_AREA, cs, ss);

	return run_exit(&site, STUBS, &initial_cpu);
}

static struct cpu run_exit_stub(struct epti_site site)
{
	return run_exit_stub_with_frame(site, USER_CS, USER_SS);
}

#define SITE(...)	((struct epti_site){ .address = TEXT, __VA_ARGS__ })

TEST(syscall_stub_takes_10_instructions)
{
	CHECK_EQ(run_entry_stub(EPTI_STUB_SYSCALL).instruction_count, 10);
}

TEST(syscall_stub_keeps_the_flags_that_sysenter_has_not_saved)
{
	CHECK(!run_entry_stub(EPTI_STUB_SYSCALL).flags_written);
}

TEST(interrupt_stub_moves_five_words_in_26_instructions)
{
	struct cpu cpu = run_entry_stub(EPTI_STUB_INTERRUPT);

	CHECK_EQ(cpu.reg[RSP], KERNEL_STACK - 40);
	CHECK_EQ(cpu.instruction_count, 26);
}

TEST(fault_stub_moves_six_words_in_28_instructions)
{
	struct cpu cpu = run_entry_stub(EPTI_STUB_FAULT);

	CHECK_EQ(cpu.reg[RSP], KERNEL_STACK - 48);
	CHECK_EQ(cpu.instruction_count, 28);
}

TEST(interrupt_stub_aligns_the_stack_as_the_cpu_does)
{
	struct cpu cpu = run_entry(EPTI_STUB_INTERRUPT, STUBS, HANDLER, ENTRY_AREA,
				   KERNEL_STACK + 15);

	CHECK_EQ(cpu.reg[RSP], KERNEL_STACK - 40);
}

TEST(syscall_stub_is_patched_with_its_entry_area_and_handler_and_padded_with_int3)
{
	struct code expected_code = CODE("0: movq %rax, 0b - 0x40000000 + 0x7d8(%rip)\n"
					 "movq %rcx, 0b - 0x40000000 + 0x7f0(%rip)\n"
					 "movl $0, %eax; movl $0, %ecx; vmfunc\n"
					 "movq 0b - 0x40000000 + 0x7d8(%rip), %rax\n"
					 "movq 0b - 0x40000000 + 0x7f0(%rip), %rcx\n"
					 "movq $0, 0b - 0x40000000 + 0x7d8(%rip)\n"
					 "movq $0, 0b - 0x40000000 + 0x7f0(%rip)\n"
					 "{disp32} jmp 0b + 0x1000; .org 0b + 128, 0xcc");
	u8 code[EPTI_ENTRY_STUB_SIZE];
	struct epti_stub stub;

	CHECK(epti_build_entry(&stub, code, STUBS, EPTI_STUB_SYSCALL, STUBS + 0x1000, AREA_ALIAS));
	CHECK_EQ(expected_code.length, sizeof(code));
	CHECK(!memcmp(code, expected_code.bytes, sizeof(code)));
}

TEST(entry_stub_is_rejected_for_a_handler_out_of_range)
{
	for (enum epti_stub_kind kind = EPTI_STUB_SYSCALL; kind <= EPTI_STUB_FAULT; kind++) {
		u8 code[EPTI_ENTRY_STUB_SIZE];
		struct epti_stub stub;

		CHECK(!epti_build_entry(&stub, code, STUBS, kind, 0xffff888000000000, AREA_ALIAS));
		CHECK_EQ(stub.kind, EPTI_STUB_NONE);
	}
}

TEST(syscall_stub_is_rejected_for_an_entry_area_out_of_range)
{
	u8 code[EPTI_ENTRY_STUB_SIZE];
	struct epti_stub stub;

	CHECK(!epti_build_entry(&stub, code, STUBS, EPTI_STUB_SYSCALL, HANDLER, ENTRY_AREA));
}

TEST(stubs_of_system_calls_overwrite_the_addresses_in_the_last_iret_frame)
{
	struct cpu entry_cpu = run_entry_stub(EPTI_STUB_SYSCALL);
	struct cpu exit_cpu = run_exit_stub(SITE(.kind = EPTI_SYSRETQ));

	CHECK_EQ(cpu_read_word(&entry_cpu, AREA_ALIAS - 8 * (FRAME_WORDS - FRAME_RIP)), 0);
	CHECK_EQ(cpu_read_word(&entry_cpu, AREA_ALIAS - 8 * (FRAME_WORDS - FRAME_RSP)), 0);
	CHECK_EQ(cpu_read_word(&exit_cpu, ENTRY_AREA - 8 * (FRAME_WORDS - FRAME_RIP)), 0);
	CHECK_EQ(cpu_read_word(&exit_cpu, ENTRY_AREA - 8 * (FRAME_WORDS - FRAME_RSP)),
		 exit_cpu.reg[R11]);
}

TEST(sysretq_stub_takes_14_instructions)
{
	struct cpu cpu = run_exit_stub(SITE(.kind = EPTI_SYSRETQ));

	CHECK_EQ(cpu.state, CPU_SYSRETQ);
	CHECK_EQ(cpu.instruction_count, 14);
}

TEST(sysretl_stub_returns_to_32_bit_code)
{
	CHECK_EQ(run_exit_stub(SITE(.kind = EPTI_SYSRETL)).state, CPU_SYSRETL);
}

TEST(iret_stub_takes_24_instructions)
{
	struct cpu cpu = run_exit_stub(SITE(.kind = EPTI_IRETQ));

	CHECK_EQ(cpu.state, CPU_IRETQ);
	CHECK_EQ(cpu.instruction_count, 24);
}

TEST(iret_stub_finds_a_frame_above_rsp)
{
	struct cpu cpu = run_exit_stub(SITE(.kind = EPTI_IRETQ, .frame_offset = 4088));

	CHECK(cpu.frame[FRAME_CS] == USER_CS && cpu.frame[FRAME_SS] == USER_SS);
}

TEST(iret_stub_loads_any_register_in_one_instruction)
{
	for (int reg = 0; reg < EPTI_NR_REGS; reg++) {
		struct epti_site site = SITE(.kind = EPTI_IRETQ, .frame_offset = 0x400);

		site.loaded = BIT(reg) & ALL_EXCEPT_RSP;
		site.load_offset[reg] = 0x200 + 8 * reg;
		CHECK_EQ(run_exit_stub(site).instruction_count, 24 + (reg != RSP));
	}
}

TEST(iret_stub_fits_the_longest_tail)
{
	struct cpu cpu =
		run_exit_stub(SITE(.kind = EPTI_IRETQ, .loaded = ALL_EXCEPT_RSP, .verw = true));

	CHECK_EQ(cpu.instruction_count, 24 + 15 + 1);
}

TEST(iret_stub_traps_on_a_return_to_kernel_mode)
{
	struct epti_site site = SITE(.kind = EPTI_IRETQ, .loaded = BIT(RDI), .frame_offset = 8);

	CHECK_EQ(run_exit_stub_with_frame(site, KERNEL_CS, USER_SS).state, CPU_UD2);
}

TEST(iret_stub_traps_only_on_a_16_bit_stack_in_the_ldt)
{
	struct epti_site site = SITE(.kind = EPTI_IRETQ, .loaded = BIT(RDI), .frame_offset = 8);

	CHECK_EQ(run_exit_stub_with_frame(site, USER_CS, LDT_SS16).state, CPU_UD2);
	CHECK_EQ(run_exit_stub_with_frame(site, USER_CS, LDT_SS32).state, CPU_IRETQ);
}

TEST(exit_stubs_run_verw_last_on_their_own_copy_of_the_selector)
{
	for (enum epti_return kind = EPTI_SYSRETQ; kind <= EPTI_SYSEXIT; kind++) {
		struct cpu cpu =
			run_exit_stub(SITE(.kind = kind, .verw = true, .verw_selector = 0x1218));

		CHECK(cpu.buffers_clear);
		CHECK_EQ(cpu.verw_selector, 0x1218);
	}
}

TEST(jump_reaches_exactly_2_gib_each_way)
{
	const u64 next_rip = STUBS + EPTI_JUMP_LENGTH;
	u8 code[EPTI_JUMP_LENGTH];

	CHECK(epti_build_jump(code, STUBS, next_rip + 2 * GIB - 1));
	CHECK(!memcmp(code, "\xe9\xff\xff\xff\x7f", sizeof(code)));
	CHECK(epti_build_jump(code, STUBS, next_rip - 2 * GIB));
	CHECK(!memcmp(code, "\xe9\x00\x00\x00\x80", sizeof(code)));

	CHECK(!epti_build_jump(code, STUBS, next_rip + 2 * GIB));
	CHECK(!epti_build_jump(code, STUBS, next_rip - 2 * GIB - 1));
}

static void check_site_jumps(u64 site_va)
{
	u64 page = epti_get_exit_stub_page(STUBS, site_va);
	u8 code[EPTI_JUMP_LENGTH];

	CHECK(page - STUBS < 16 * MIB && page % PAGE == 0);
	for (int index = 0; index < EPTI_MAX_SITES; index++) {
		CHECK(epti_build_jump(code, site_va, page + index * EPTI_EXIT_STUB_SIZE));
		CHECK_EQ(code[EPTI_SWAPGS_LENGTH], PUSH_ES);
	}
}

/* The byte after the SWAPGS depends on the low 24 bits of the site's address. */
TEST(jump_to_any_exit_stub_puts_an_invalid_opcode_after_the_swapgs)
{
	for (u64 i = 0; i < PAGE; i++) {
		check_site_jumps(TEXT + i);
		check_site_jumps(TEXT + i * PAGE);
		check_site_jumps(TEXT + i * PAGE + PAGE - 1);
	}
}
