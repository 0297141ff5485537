// SPDX-License-Identifier: GPL-2.0
/* Tests of epti_probe_kpti() and epti_find_cr3_load(). */
#include "kpti.h"
#include "unit.h"

#define DIRECT_MAP	0xffff888000000000ULL
#define ENTRY_AREA	0xfffffe0000000000ULL
#define ESPFIX		0xffffff0000000000ULL
#define TEXT_32BIT	0xc1000000ULL

#define RECURSIVE_INDEX	493
#define MAX_READS	400

#define LOAD_CR3	"swapgs; mov %cr3, %rsp; and $~0x1800, %rsp; mov %rsp, %cr3; ret"
#define CONDITIONAL_LOAD_CR3	"swapgs; btl $1, %gs:0x7018; jc 1f; mov %rsp, %cr3; 1: ret"

static void write_entry_code(struct code code)
{
	guest_write(TEXT, code.bytes, code.length);
}

static enum epti_cr3_load find_cr3_load(struct code code)
{
	write_entry_code(code);
	return epti_find_cr3_load(&guest.space, TEXT);
}

static enum epti_kpti probe_kpti(void)
{
	guest.read_count = 0;
	return epti_probe_kpti(&guest.space, TEXT);
}

static void map_direct_map(void)
{
	*guest_get_entry(DIRECT_MAP + 2 * MIB, L2) = KERNEL_DATA | LARGE;
}

TEST(cr3_load_is_found_in_the_entry_path)
{
	CHECK_EQ(find_cr3_load(CODE(LOAD_CR3)), EPTI_CR3_LOAD_ALWAYS);
	CHECK_EQ(find_cr3_load(CODE("jmp 1f; int3; 1:" LOAD_CR3)), EPTI_CR3_LOAD_ALWAYS);
	CHECK_EQ(find_cr3_load(CODE("call 1f; 1: pop %rax;" LOAD_CR3)), EPTI_CR3_LOAD_ALWAYS);
	CHECK_EQ(find_cr3_load(CODE(CONDITIONAL_LOAD_CR3)), EPTI_CR3_LOAD_CONDITIONAL);
}

TEST(cr3_load_is_not_found_if_skipped_or_in_the_exit_path)
{
	CHECK_EQ(find_cr3_load(CODE("jmp 1f; mov %rsp, %cr3; 1: ret")), EPTI_CR3_LOAD_NONE);
	CHECK_EQ(find_cr3_load(CODE("call 1f; mov %rsp, %cr3; 1: ret")), EPTI_CR3_LOAD_NONE);
	CHECK_EQ(find_cr3_load(CODE("call *%rax; mov %rsp, %cr3")), EPTI_CR3_LOAD_NONE);
	CHECK_EQ(find_cr3_load(CODE("mov %rsp, %cr4; sysretq; mov %rsp, %cr3")),
		 EPTI_CR3_LOAD_NONE);
	CHECK_EQ(find_cr3_load(CODE("1: jmp 1b")), EPTI_CR3_LOAD_NONE);
}

/* The entry code of FreeBSD for i386 branches to its CR3 load. */
TEST(cr3_load_is_found_only_after_an_early_branch)
{
	CHECK_EQ(find_cr3_load(CODE("testb $3, 16(%rsp); jnz 1f; call *%rax; 1:" LOAD_CR3)),
		 EPTI_CR3_LOAD_CONDITIONAL);
	CHECK_EQ(find_cr3_load(CODE(".skip 8, 0x90; jnz 1f; call *%rax; 1:" LOAD_CR3)),
		 EPTI_CR3_LOAD_NONE);
}

/* FreeBSD for amd64 maps its text writable, with 4 KiB pages. */
TEST(kpti_may_keep_text_mapped_writable_with_small_pages)
{
	write_entry_code(CODE(LOAD_CR3));
	guest_map_pages(TEXT + 2 * MIB, 4 * 512, KERNEL_CODE | WRITABLE);
	CHECK_EQ(probe_kpti(), EPTI_KPTI_ON);

	guest_map_pages(DIRECT_MAP, 512, KERNEL_CODE | WRITABLE);
	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

TEST(kpti_is_off_without_a_cr3_load)
{
	write_entry_code(CODE("swapgs; sysretq"));

	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

TEST(kpti_needs_entry_code_on_a_supervisor_page)
{
	write_entry_code(CODE(LOAD_CR3));
	CHECK_EQ(probe_kpti(), EPTI_KPTI_ON);

	*guest_get_entry(TEXT, L1) |= USER;
	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

TEST(kpti_is_off_with_a_writable_large_page_in_the_direct_map)
{
	write_entry_code(CODE(LOAD_CR3));
	map_direct_map();
	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);

	*guest_get_entry(DIRECT_MAP, L3) = KERNEL_DATA | LARGE;
	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

TEST(kpti_is_off_with_a_writable_large_page_in_the_image)
{
	write_entry_code(CODE(LOAD_CR3));
	for (int index = 0; index < 8; index++)
		guest_map_pages(EPTI_UPPER_HALF + index * 512 * GIB, 1, KERNEL_DATA);
	*guest_get_entry(TEXT + 32 * MIB, L2) = KERNEL_DATA | LARGE;

	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

TEST(kpti_is_off_with_a_direct_map_of_small_pages)
{
	write_entry_code(CODE(LOAD_CR3));
	guest_map_pages(DIRECT_MAP, 64 * 512, KERNEL_DATA);

	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

TEST(kpti_may_keep_text_user_pages_and_read_only_aliases_mapped)
{
	write_entry_code(CODE(LOAD_CR3));
	*guest_get_entry(TEXT + 2 * MIB, L2) = KERNEL_CODE | LARGE;
	*guest_get_entry(TEXT + 4 * MIB, L2) = TABLE | LARGE;
	*guest_get_entry(TEXT + 6 * MIB, L2) = WRITABLE | LARGE;
	*guest_get_entry(ESPFIX, PML4) = make_pte(0x20, TABLE);
	guest_fill_table(0x20, 0, make_pte(0x21, PRESENT));
	guest_fill_table(0x21, 0, make_pte(0x22, TABLE));
	guest_fill_table(0x22, 0, make_pte(0x23, KERNEL_DATA));

	CHECK_EQ(probe_kpti(), EPTI_KPTI_ON);
}

/* From Linux 6.2 on, each possible CPU's entry area is at a random address. */
TEST(kpti_is_recognized_at_a_fixed_cost_with_8192_scattered_entry_areas)
{
	write_entry_code(CODE(LOAD_CR3));
	for (u64 cpu = 0; cpu < 8192; cpu++)
		guest_map_pages(ENTRY_AREA + cpu * 62 * MIB, 20, KERNEL_DATA);

	CHECK_EQ(probe_kpti(), EPTI_KPTI_ON);
	CHECK(guest.read_count < MAX_READS);
}

/* KAISER has an L3 table for each PML4 entry, and maps every thread's stack. */
TEST(kpti_is_recognized_at_a_fixed_cost_with_40000_thread_stacks)
{
	write_entry_code(CODE(LOAD_CR3));
	for (u64 thread = 0; thread < 40000; thread++)
		guest_map_pages(DIRECT_MAP + thread * 48 * PAGE, 4, KERNEL_DATA);
	CHECK_EQ(probe_kpti(), EPTI_KPTI_ON);
	CHECK(guest.read_count < MAX_READS);

	for (u64 index = 0; index < EPTI_HALF_ENTRIES; index++)
		guest_get_entry(EPTI_UPPER_HALF + index * 512 * GIB, L3);
	CHECK_EQ(probe_kpti(), EPTI_KPTI_ON);
	CHECK(guest.read_count < MAX_READS);
}

TEST(unconfirmed_kpti_requires_a_recursive_entry_and_a_conditional_cr3_load)
{
	map_direct_map();
	write_entry_code(CODE(CONDITIONAL_LOAD_CR3));
	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);

	guest_get_frame(PML4_GFN)[RECURSIVE_INDEX] = make_pte(PML4_GFN, KERNEL_DATA);
	CHECK_EQ(probe_kpti(), EPTI_KPTI_UNCONFIRMED);

	write_entry_code(CODE(LOAD_CR3));
	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

TEST(kpti_is_recognized_under_five_level_paging)
{
	write_entry_code(CODE(LOAD_CR3));
	guest_get_frame(0x20)[511] = make_pte(PML4_GFN, TABLE);
	guest.space.cr3 = make_pte(0x20, 0);
	guest.space.paging = EPTI_PAGING_5LEVEL;
	CHECK_EQ(probe_kpti(), EPTI_KPTI_ON);

	map_direct_map();
	CHECK_EQ(probe_kpti(), EPTI_KPTI_OFF);
}

/* The first instruction is one byte long in 32-bit mode, and a REX prefix in 64-bit mode. */
static noinline void write_32bit_entry_code(u64 gfn)
{
	struct code code = CODE(".code32; dec %eax; jz 1f; mov %eax, %cr3; 1: iret; .code64");

	memcpy(guest_get_frame(gfn), code.bytes, code.length);
}

TEST(kpti_is_recognized_under_pae_paging)
{
	enum { PDPT_INDEX = 4, DIRECTORY_GFN = 0x20, CODE_GFN = 0x1000 };
	u64 *page_directory = guest_get_frame(DIRECTORY_GFN);

	guest.space.paging = EPTI_PAGING_PAE;
	guest.space.cr3 += PDPT_INDEX * sizeof(u64);
	guest_get_frame(PML4_GFN)[PDPT_INDEX + 3] = make_pte(DIRECTORY_GFN, PRESENT);
	page_directory[8] = make_pte(CODE_GFN, KERNEL_CODE | LARGE);
	write_32bit_entry_code(CODE_GFN);
	CHECK_EQ(epti_probe_kpti(&guest.space, TEXT_32BIT), EPTI_KPTI_ON);

	page_directory[100] = KERNEL_DATA | LARGE;
	CHECK_EQ(epti_probe_kpti(&guest.space, TEXT_32BIT), EPTI_KPTI_OFF);

	page_directory[3] = make_pte(DIRECTORY_GFN, KERNEL_DATA);
	CHECK_EQ(epti_probe_kpti(&guest.space, TEXT_32BIT), EPTI_KPTI_UNCONFIRMED);
}

TEST(kpti_is_recognized_under_32bit_paging)
{
	enum { TABLE_GFN = 0x20, CODE_GFN };
	u32 *page_directory = (u32 *)guest_get_frame(PML4_GFN);
	u32 *page_table = (u32 *)guest_get_frame(TABLE_GFN);

	guest.space.paging = EPTI_PAGING_32BIT;
	page_directory[TEXT_32BIT >> 22] = make_pte(TABLE_GFN, TABLE);
	page_table[1023] = make_pte(CODE_GFN, KERNEL_CODE);
	write_32bit_entry_code(CODE_GFN);
	CHECK_EQ(epti_probe_kpti(&guest.space, TEXT_32BIT + 1023 * PAGE), EPTI_KPTI_ON);

	page_directory[1023] = PRESENT | WRITABLE | LARGE;
	CHECK_EQ(epti_probe_kpti(&guest.space, TEXT_32BIT + 1023 * PAGE), EPTI_KPTI_OFF);

	page_directory[768] = make_pte(PML4_GFN, PRESENT | WRITABLE);
	CHECK_EQ(epti_probe_kpti(&guest.space, TEXT_32BIT + 1023 * PAGE), EPTI_KPTI_UNCONFIRMED);
}
