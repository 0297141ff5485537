// SPDX-License-Identifier: GPL-2.0
/*
 * Tests of epti_scan_run().  A tail is the code from a site's SWAPGS to its return
 * instruction.  Each tail that the scanner accepts is also interpreted, and compared with
 * its stub.
 */
#include "guest_linux.h"
#include "run_stubs.h"
#include "unit.h"

static struct epti_scan scan;
static const struct epti_site *const sites = scan.sites;

/* Scans from @entry_point, and returns the number of sites found. */
static unsigned int scan_entry_point(u64 entry_point)
{
	u64 read_count;

	memset(&scan, 0, sizeof(scan));
	epti_scan_add(&scan, entry_point);
	epti_scan_run(&scan, &guest.space);

	read_count = guest.read_count;
	for (unsigned int i = 0; i < scan.nr_sites; i++)
		check_stub_matches_tail(&sites[i]);
	guest.read_count = read_count;
	return scan.nr_sites;
}

static unsigned int write_and_scan_code(u64 entry_point, struct code code)
{
	guest_reset();
	guest_write(entry_point, code.bytes, code.length);
	return scan_entry_point(entry_point);
}

#define COUNT_SITES(text)	write_and_scan_code(TEXT, CODE(text))
#define CHECK_ACCEPTED(tail)	CHECK_EQ(COUNT_SITES("swapgs; " tail), 1)
#define CHECK_REJECTED(tail)	CHECK_EQ(COUNT_SITES("swapgs; " tail), 0)

/* Most tails need a first instruction that is longer than a byte. */
#define NOP2		"xchgw %ax, %ax; "
#define EXIT		"swapgs; sysretq; "

TEST(linux_4_4_has_a_sysret_without_verw_and_an_iret_that_loads_registers)
{
	static const int register_order[] = {
		R15, R14, R13, R12, RBP, RBX, R11, R10, R9, R8, RAX, RCX, RDX, RSI, RDI,
	};

	CHECK_EQ(COUNT_SITES(".include \"tails/linux-4.4.S\""), 2);
	CHECK(sites[0].kind == EPTI_SYSRETQ && !sites[0].verw);
	CHECK(sites[1].kind == EPTI_IRETQ && !sites[1].verw);
	CHECK_EQ(sites[1].frame_offset, 128);
	CHECK_EQ(sites[1].loaded, 0xffff & ~BIT(RSP));
	for (int i = 0; i < ARRAY_SIZE(register_order); i++)
		CHECK_EQ(sites[1].load_offset[register_order[i]], 8 * i);
}

TEST(linux_5_10_has_a_sysret_without_verw_and_a_jump_to_iret)
{
	CHECK_EQ(COUNT_SITES(".include \"tails/linux-5.10.S\""), 2);
	CHECK(sites[0].kind == EPTI_SYSRETQ && !sites[0].verw);
	CHECK(sites[1].kind == EPTI_IRETQ && !sites[1].loaded && !sites[1].frame_offset);
	CHECK(!scan.switches_cr3);
}

TEST(linux_6_1_has_verw_before_both_returns)
{
	CHECK_EQ(COUNT_SITES(".include \"tails/linux-6.1.S\""), 2);
	CHECK(sites[0].kind == EPTI_SYSRETQ && sites[0].verw && sites[0].verw_selector == 0x18);
	CHECK(sites[1].kind == EPTI_IRETQ && sites[1].verw && sites[1].verw_selector == 0x18);
}

TEST(linux_6_12_has_both_sysrets_and_an_iret_that_tests_cs)
{
	CHECK_EQ(COUNT_SITES(".include \"tails/linux-6.12.S\""), 3);
	CHECK(sites[0].kind == EPTI_SYSRETQ && sites[0].verw);
	CHECK(sites[1].kind == EPTI_IRETQ && sites[1].verw && !sites[1].frame_offset);
	CHECK(sites[2].kind == EPTI_SYSRETL && sites[2].verw);
}

TEST(site_is_at_the_swapgs)
{
	CHECK_EQ(COUNT_SITES("popq %rdi; popq %rsp;" EXIT), 1);
	CHECK_EQ(sites[0].address, TEXT + 2);
}

TEST(site_includes_a_verw_directly_before_the_swapgs)
{
	CHECK_EQ(COUNT_SITES("jmp 2f; 1: .short 0x18; 2: verw 1b(%rip);" EXIT), 1);
	CHECK_EQ(sites[0].address, TEXT + 4);
	CHECK(sites[0].verw && sites[0].verw_selector == 0x18);
}

TEST(swapgs_after_a_verw_is_a_second_site_if_a_branch_skips_the_verw)
{
	CHECK_EQ(COUNT_SITES("jz 1f; verw 0(%rip); 1:" EXIT), 2);
	CHECK(sites[0].verw && !sites[1].verw);
}

TEST(tail_may_be_sti_and_sysexit)
{
	CHECK_ACCEPTED("sti; sysexitl");
	CHECK_EQ(sites[0].kind, EPTI_SYSEXIT);
	CHECK_REJECTED("sti; sysexitq");
	CHECK_REJECTED("sti; sysretq");
	CHECK_REJECTED(NOP2 "sti; sysexitl");
}

TEST(site_cannot_resume_if_its_patch_covers_the_iret)
{
	CHECK_ACCEPTED("iretq");
	CHECK_EQ(sites[0].resume_address, 0);
}

TEST(scan_follows_the_indirect_jump_out_of_a_per_cpu_entry_trampoline)
{
	const u64 trampoline = 0xfffffe0000006000;
	struct code entry_code = CODE("movq $0xffffffff81000000, %rdi; jmp *%rdi");

	CHECK_EQ(COUNT_SITES(EXIT), 1);
	guest_write(trampoline, entry_code.bytes, entry_code.length);
	CHECK_EQ(scan_entry_point(trampoline), 1);

	/* Elsewhere, such a load is a function pointer. */
	guest_write(TEXT + MIB, entry_code.bytes, entry_code.length);
	CHECK_EQ(scan_entry_point(TEXT + MIB), 0);
}

TEST(tail_may_have_nops_where_verw_was_patched_out)
{
	CHECK_ACCEPTED("{disp32} nopl 0(%rax); nop; nopw %cs:0(%rax, %rax); sysretq");
	CHECK(!sites[0].verw);
}

TEST(tail_may_pop_registers)
{
	CHECK_ACCEPTED("popq %r15; popq %rax; addq $8, %rsp; iretq");
	CHECK_EQ(sites[0].loaded, BIT(R15) | BIT(RAX));
	CHECK_EQ(sites[0].load_offset[RAX], 8);
	CHECK_EQ(sites[0].frame_offset, 24);
}

TEST(tail_keeps_the_last_load_of_a_register)
{
	CHECK_ACCEPTED("popq %r8; movq 0x200(%rsp), %r8; iretq");
	CHECK_EQ(sites[0].load_offset[R8], 0x208);
}

TEST(tail_may_test_the_frame_before_a_pop)
{
	CHECK_ACCEPTED("testb $3, 16(%rsp); jz 1f; popq %rdi\n"
		       "testb $4, 32(%rsp); jz 2f; 1: ud2; 2: iretq");
	CHECK_EQ(sites[0].frame_offset, 8);
}

TEST(tail_lists_both_pages_of_a_page_crossing_return)
{
	CHECK_EQ(write_and_scan_code(TEXT + PAGE - 5, CODE(EXIT)), 1);
	CHECK_EQ(sites[0].nr_pages, 2);
	CHECK(sites[0].pages[0] == TEXT && sites[0].pages[1] == TEXT + PAGE);
}

TEST(tail_may_end_on_the_last_mapped_byte)
{
	CHECK_EQ(write_and_scan_code(TEXT + PAGE - 6, CODE(EXIT)), 1);
	CHECK_EQ(sites[0].nr_pages, 1);
}

TEST(tail_is_rejected_if_its_return_is_truncated)
{
	CHECK_EQ(write_and_scan_code(TEXT + PAGE - 5, CODE("swapgs; .byte 0x48, 0x0f")), 0);
}

TEST(tail_is_rejected_beyond_four_pages)
{
	CHECK_ACCEPTED(".rept 3; jmp 1f; .skip 4096, 0xcc; 1: ; .endr; sysretq");
	CHECK_REJECTED(".rept 4; jmp 1f; .skip 4096, 0xcc; 1: ; .endr; sysretq");
}

TEST(tail_is_rejected_beyond_64_instructions)
{
	CHECK_ACCEPTED(".rept 63;" NOP2 ".endr; sysretq");
	CHECK_REJECTED(".rept 64;" NOP2 ".endr; sysretq");
}

TEST(tail_is_rejected_if_the_patch_would_cover_a_second_instruction)
{
	CHECK_ACCEPTED("iretq");
	CHECK_REJECTED("nop; iretq");
	CHECK_REJECTED("popq %rdi; iretq");
}

TEST(tail_is_rejected_if_it_has_a_store)
{
	CHECK_REJECTED("movq %rax, (%rsp); iretq");
	CHECK_REJECTED("pushq %r8; popq %r8; iretq");
	CHECK_REJECTED("addq $8, (%rsp); iretq");
}

TEST(tail_is_rejected_if_it_modifies_a_register_other_than_by_a_load)
{
	CHECK_REJECTED("xorl %eax, %eax; sysretq");
	CHECK_REJECTED("addq $8, %rax; iretq");
	CHECK_REJECTED("addq $8, %r12; iretq");
	CHECK_REJECTED("xchgq %r8, %rax; iretq");
	CHECK_REJECTED("movq %rbx, %rax; iretq");
}

TEST(tail_is_rejected_if_it_has_a_call)
{
	CHECK_REJECTED("call 1f; sysretq; 1: ret");
}

TEST(tail_is_rejected_if_it_jumps_indirectly)
{
	CHECK_REJECTED("jmp *%rax; iretq");
	CHECK_REJECTED("jmp *1f(%rip); 1: iretq");
}

TEST(tail_is_rejected_if_it_loads_cr3)
{
	CHECK_REJECTED("movq %rdi, %cr3; sysretq");
}

TEST(tail_is_rejected_if_it_has_a_second_swapgs)
{
	CHECK_EQ(COUNT_SITES("swapgs;" EXIT), 1);
	CHECK_EQ(sites[0].address, TEXT + EPTI_SWAPGS_LENGTH);
}

TEST(tail_is_rejected_if_it_loads_from_outside_the_stack)
{
	CHECK_REJECTED("movq 8(%rbp), %rax; iretq");
	CHECK_REJECTED("movq 8(%r12), %rax; iretq");
	CHECK_REJECTED("movq 8(%rsp, %r12), %rax; iretq");
	CHECK_REJECTED("movq %gs:8(%rsp), %rax; iretq");
	CHECK_REJECTED("movq 8(%esp), %rax; iretq");
}

TEST(tail_is_rejected_if_it_loads_part_of_a_register)
{
	CHECK_REJECTED("movl 8(%rsp), %eax; iretq");
	CHECK_REJECTED("popw %ax; iretq");
}

TEST(tail_is_rejected_if_it_sets_rsp_other_than_by_adding)
{
	CHECK_REJECTED(NOP2 "popq %rsp; iretq");
	CHECK_REJECTED("movq 8(%rsp), %rsp; iretq");
	CHECK_REJECTED("andq $16, %rsp; iretq");
	CHECK_REJECTED("addl $8, %esp; iretq");
}

TEST(tail_is_rejected_if_it_loads_from_outside_a_page_above_rsp)
{
	CHECK_ACCEPTED("movq 4088(%rsp), %rax; iretq");
	CHECK_REJECTED("movq 4096(%rsp), %rax; iretq");
	CHECK_REJECTED("movq -8(%rsp), %rax; iretq");
}

TEST(tail_is_rejected_if_its_frame_is_outside_a_page_above_rsp)
{
	CHECK_ACCEPTED("addq $4088, %rsp; iretq");
	CHECK_REJECTED("addq $4096, %rsp; iretq");
	CHECK_REJECTED("subq $8, %rsp; iretq");
	CHECK_REJECTED(".rept 4; addq $0x40000000, %rsp; .endr; iretq");
}

TEST(tail_is_rejected_if_it_uses_the_stack_before_sysret)
{
	CHECK_REJECTED("movq (%rsp), %rcx; sysretq");
	CHECK_REJECTED("addq $8, %rsp; sysretq");
	CHECK_REJECTED("testb $3, 8(%rsp); jz 1f; sysretq; 1: ud2");
	CHECK_REJECTED("testb $4, 32(%rsp); jnz 1f; sysretq; 1: ud2");
}

TEST(tail_is_rejected_if_it_branches_on_flags_of_unknown_origin)
{
	CHECK_REJECTED("jz 1f; 1: iretq");
	CHECK_REJECTED("jo 1f; 1: iretq");
	CHECK_REJECTED("testb $3, 8(%rsp); addq $0, %rsp; jnz 1f; 1: iretq");
	CHECK_REJECTED("testb $3, 8(%rsp); verw 1f(%rip); jnz 1f; 1: iretq");
}

TEST(tail_is_rejected_if_it_branches_on_another_flag_than_zf)
{
	CHECK_REJECTED("testb $3, 8(%rsp); jp 1f; 1: iretq");
}

TEST(tail_is_rejected_if_it_tests_other_bits_than_the_stub)
{
	CHECK_REJECTED("testb $1, 8(%rsp); jnz 1f; 1: iretq");
	CHECK_REJECTED("testb $3, 32(%rsp); jnz 1f; 1: iretq");
	CHECK_REJECTED("testb $4, 8(%rsp); jnz 1f; 1: iretq");
	CHECK_REJECTED("testb $3, 8(%rbp); jnz 1f; 1: iretq");
	CHECK_REJECTED("testb $3, -1(%rsp); jnz 1f; 1: iretq");
	CHECK_REJECTED("testb $3, (%rsp); jnz 1f; 1: testb $3, 8(%rsp); jnz 2f; 2: iretq");
}

TEST(tail_is_rejected_if_only_a_return_to_kernel_mode_reaches_iret)
{
	CHECK_REJECTED("testb $3, 8(%rsp); jz 1f; ud2; 1: iretq");
}

TEST(tail_is_rejected_if_only_a_stack_in_the_ldt_reaches_iret)
{
	CHECK_REJECTED("testb $4, 32(%rsp); jnz 1f; ud2; 1: iretq");
}

TEST(tail_is_rejected_if_its_verw_operand_cannot_be_copied)
{
	CHECK_REJECTED("verw (%rsp); sysretq");
	CHECK_REJECTED("verw %ax; sysretq");
	CHECK_REJECTED("verw 0x100000(%rip); sysretq");
}

TEST(tail_is_rejected_if_it_has_another_group6_instruction)
{
	CHECK_REJECTED("verr 0(%rip); sysretq");
	CHECK_REJECTED("lldt 0(%rip); sysretq");
}

TEST(tail_is_rejected_if_it_ends_in_another_kind_of_return)
{
	CHECK_REJECTED(NOP2 "iretl");
	CHECK_REJECTED("iretw");
	CHECK_REJECTED("lretq");
	CHECK_REJECTED("sysexitl");
}

TEST(tail_is_rejected_if_it_loops)
{
	CHECK_REJECTED("1: jmp 1b");
}

TEST(tail_is_rejected_if_an_opcode_is_in_another_map)
{
	CHECK_REJECTED("vaddps %xmm0, %xmm0, %xmm0; iretq");	/* 0x58, like POP */
	CHECK_REJECTED(".byte 0xd5, 0x80, 0x90, 0xc0; iretq");	/* REX2, and 0x90 of SETO */
	CHECK_REJECTED(".byte 0xd5, 0x80, 0x58, 0xc0; iretq");	/* REX2, and 0x58 of ADDPS */
}

/* Linux's decoder treats UD2 followed by "kvm" as a prefix. */
TEST(tail_is_rejected_if_it_has_a_forced_emulation_prefix)
{
	CHECK_REJECTED("ud2; .ascii \"kvm\"; sysretq");
}

TEST(scan_follows_both_paths_of_a_branch)
{
	CHECK_EQ(COUNT_SITES("jc 1f;" EXIT "1: {disp32} js 2f;" EXIT "2:" EXIT), 3);
}

TEST(scan_follows_a_jump_backwards)
{
	struct code code = CODE("1:" EXIT "jmp 1b");

	guest_write(TEXT, code.bytes, code.length);
	CHECK_EQ(scan_entry_point(TEXT + code.length - 2), 1);
}

TEST(scan_does_not_follow_calls)
{
	CHECK_EQ(COUNT_SITES("call 1f; call *%rax; swapgs; iretq; 1:" EXIT), 1);
	CHECK_EQ(sites[0].kind, EPTI_IRETQ);
}

TEST(scan_does_not_run_past_the_end_of_a_block)
{
	CHECK_EQ(COUNT_SITES("ret;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("ret $8;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("lretq;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("lretq $8;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("iretq;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("sysretq;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("sysexitl;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("int3;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("ud2;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("jmp *%rax;" EXIT), 0);
	CHECK_EQ(COUNT_SITES("ljmpl *(%rax);" EXIT), 0);
	CHECK_EQ(COUNT_SITES("jmp 1f;" EXIT "1: int3"), 0);
}

TEST(scan_ignores_a_site_within_an_operand)
{
	CHECK_EQ(COUNT_SITES(".byte 0x48, 0xb8;" EXIT ".short 0"), 0);
}

TEST(scan_rejects_other_group7_instructions)
{
	CHECK_EQ(COUNT_SITES("rdtscp; sysretq"), 0);
	CHECK_EQ(COUNT_SITES(".byte 0x66;" EXIT), 0);
}

TEST(scan_reports_a_site_with_several_paths_once)
{
	CHECK_EQ(COUNT_SITES("jz 1f; jc 2f; 1: nop; 2:" EXIT), 1);
}

TEST(scan_starts_from_every_entry_point_once)
{
	struct code code = CODE(EXIT);

	for (int i = 0; i < 6; i++) {
		guest_write(TEXT + i % 3 * MIB, code.bytes, code.length);
		epti_scan_add(&scan, TEXT + i % 3 * MIB);
	}
	epti_scan_run(&scan, &guest.space);

	CHECK_EQ(scan.nr_blocks, 3);
	CHECK_EQ(scan.nr_sites, 3);
}

TEST(scan_skips_non_executable_code)
{
	CHECK_EQ(COUNT_SITES(EXIT), 1);
	*guest_get_entry(TEXT, L1) |= NX;
	CHECK_EQ(scan_entry_point(TEXT), 0);
}

TEST(scan_stops_at_a_non_executable_page)
{
	CHECK_EQ(write_and_scan_code(TEXT + PAGE - 1, CODE("nop;" EXIT)), 1);
	*guest_get_entry(TEXT + PAGE, L1) |= NX;
	CHECK_EQ(scan_entry_point(TEXT + PAGE - 1), 0);
}

TEST(scan_skips_code_whose_frame_is_unreadable)
{
	*guest_get_entry(TEXT, L1) = make_pte(UNREADABLE_GFN, KERNEL_CODE);
	CHECK_EQ(scan_entry_point(TEXT), 0);
}

TEST(scan_skips_user_pages)
{
	CHECK_EQ(COUNT_SITES(EXIT), 1);
	*guest_get_entry(TEXT, L1) |= USER;
	CHECK_EQ(scan_entry_point(TEXT), 0);
}

TEST(scan_skips_the_lower_half)
{
	CHECK_EQ(write_and_scan_code(0x400000, CODE(EXIT)), 0);
}

TEST(scan_skips_an_entry_point_that_is_not_mapped)
{
	CHECK_EQ(scan_entry_point(TEXT), 0);
}

TEST(scan_finds_a_cr3_load_after_a_branch)
{
	COUNT_SITES("jz 1f; ret; 1: movq %r14, %cr3; ret");
	CHECK(scan.switches_cr3);
	CHECK_EQ(scan.nr_cr3_loads, 1);
	CHECK_EQ(scan.cr3_loads[0], TEXT + 3);
}

/* RHEL 7 has two loads in the entry code of each kind of interrupt. */
TEST(scan_is_complete_with_200_cr3_loads_in_2000_blocks)
{
	COUNT_SITES(".rept 200; movq %rax, %cr3; .rept 10; jz 1f; 1: ; .endr; .endr; ret");
	CHECK_EQ(scan.nr_cr3_loads, 200);
	CHECK(!scan.incomplete);
}

TEST(scan_still_finds_the_sites_of_code_that_loads_cr3)
{
	CHECK_EQ(COUNT_SITES("movq %rdi, %cr3;" EXIT), 1);
	CHECK(scan.switches_cr3);
}

TEST(scan_ignores_an_unreachable_cr3_load)
{
	COUNT_SITES("jmp 1f; movq %rdi, %cr3; 1: ret");
	CHECK(!scan.switches_cr3);
}

TEST(scan_ignores_a_load_of_cr3_in_a_called_function)
{
	COUNT_SITES("call 1f; ret; 1: movq %rdi, %cr3; ret");
	CHECK(!scan.switches_cr3);
}

TEST(scan_ignores_reads_of_cr3_and_loads_of_other_registers)
{
	COUNT_SITES("movq %cr3, %rax; movq %rbx, %cr2; movq %rbx, %cr4; movq %rax, %db3; ret");
	CHECK(!scan.switches_cr3);
}

TEST(scan_terminates_on_a_loop)
{
	CHECK_EQ(COUNT_SITES("1: jz 2f; jmp 1b; 2: jc 1b; jmp 2b"), 0);
	CHECK(guest.read_count < 200);
}

TEST(scan_keeps_at_most_max_sites)
{
	CHECK_EQ(COUNT_SITES(".rept 20; jz 1f;" EXIT "1: ; .endr"), EPTI_MAX_SITES);
	CHECK(scan.incomplete && !scan.switches_cr3);
}

TEST(scan_keeps_at_most_max_blocks)
{
	COUNT_SITES(".rept 5000; jmp 1f; 1: ; .endr");
	CHECK_EQ(scan.nr_blocks, EPTI_MAX_BLOCKS);
}

/* Maps 1 GiB of kernel text in which every page is an alias of @page. */
static void alias_text(struct code page)
{
	CHECK_EQ(page.length, PAGE);
	guest_write(TEXT, page.bytes, PAGE);
	for (u64 offset = 0; offset < 2 * MIB; offset += PAGE)
		*guest_get_entry(TEXT + offset, L1) = *guest_get_entry(TEXT, L1);
	for (u64 offset = 0; offset < GIB; offset += 2 * MIB)
		*guest_get_entry(EPTI_LINUX_IMAGE_BASE + offset, L2) = *guest_get_entry(TEXT, L2);
}

/* The scanner decodes 32,768 instructions, most of them with one read. */
#define MAX_READS	50000

TEST(scan_terminates_on_code_without_a_block_end)
{
	alias_text(CODE(".skip 4096, 0x90"));

	CHECK_EQ(scan_entry_point(TEXT), 0);
	CHECK(guest.read_count < MAX_READS);
}

TEST(scan_counts_tails_against_the_instruction_limit)
{
	alias_text(CODE(".rept 256; swapgs; 1: testb $3, 8(%rsp); jnz 1b; .nops 6; .endr"));

	CHECK_EQ(scan_entry_point(TEXT), 0);
	CHECK(guest.read_count < MAX_READS);
}

/* A guest whose entry code exceeds the limit must not be classified as having no KPTI. */
TEST(scan_assumes_a_cr3_load_at_the_instruction_limit)
{
	COUNT_SITES(".skip 40000, 0x90; movq %rdi, %cr3");
	CHECK(scan.incomplete && scan.switches_cr3);
}

TEST(scan_assumes_a_cr3_load_at_the_block_limit)
{
	COUNT_SITES(".rept 5000; jmp 1f; 1: ; .endr; movq %rdi, %cr3");
	CHECK(scan.switches_cr3);
}

TEST(tail_may_not_have_a_nop_with_lock)
{
	CHECK_REJECTED(".byte 0xf0, 0x66; nop; iretq");
	CHECK_REJECTED(".byte 0x2e, 0x66, 0xf3, 0xf0, 0x2e; nopl (%rax); iretq");
}

TEST(site_is_valid_until_its_code_changes)
{
	struct code original_code = CODE("swapgs; .nops 7; sysretq");
	struct code modified_codes[] = {
		CODE("swapgs; verw 0(%rip)"), CODE("swapgs; .nops 7; iretq"), CODE(".nops 3"),
	};

	for (size_t i = 0; i < ARRAY_SIZE(modified_codes); i++) {
		CHECK_EQ(write_and_scan_code(TEXT, original_code), 1);
		CHECK(!scan.incomplete && epti_site_valid(&guest.space, &sites[0]));
		guest_write(TEXT, modified_codes[i].bytes, modified_codes[i].length);
		CHECK(!epti_site_valid(&guest.space, &sites[0]));
	}
}
