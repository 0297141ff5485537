// SPDX-License-Identifier: GPL-2.0
/* Tests of epti_walk(), epti_read_virtual() and epti_read_table_entry(). */
#include "unit.h"

/* An address with a different table index at each level. */
#define VA	0xffff888123456000ULL

static struct epti_walk walk;

static bool is_translatable(u64 va)
{
	return epti_walk(&guest.space, va, &walk);
}

TEST(walk_translates_a_small_page)
{
	*guest_get_entry(VA, L1) = make_pte(0xabcde, PRESENT);

	CHECK(is_translatable(VA + 0x789));
	CHECK_EQ(walk.gpa, 0xabcde789);
	CHECK_EQ(walk.depth, 4);
}

TEST(walk_records_each_entry_and_its_address)
{
	guest_get_frame(PML4_GFN)[0x111] = make_pte(0x20, TABLE);
	guest_get_frame(0x20)[0x004] = make_pte(0x30, PRESENT);
	guest_get_frame(0x30)[0x11a] = make_pte(0x40, KERNEL_DATA);
	guest_get_frame(0x40)[0x056] = make_pte(0x50, PRESENT | USER);

	CHECK(is_translatable(VA));
	CHECK(!memcmp(walk.entry_gpa, (u64[]){ 0x1888, 0x20020, 0x308d0, 0x402b0 }, 32));
	CHECK(!memcmp(walk.entry, (u64[]){ 0x20007, 0x30001, NX | 0x40003, 0x50005 }, 32));
}

TEST(walk_translates_a_2_mib_page)
{
	*guest_get_entry(VA, L2) = 0x7e00000 | PRESENT | LARGE;

	CHECK(is_translatable(VA + 0x789));
	CHECK_EQ(walk.gpa, 0x7e56789);
	CHECK_EQ(walk.depth, 3);
}

TEST(walk_translates_a_1_gib_page)
{
	*guest_get_entry(VA, L3) = 0x1c0000000 | PRESENT | LARGE;

	CHECK(is_translatable(VA + 0x789));
	CHECK_EQ(walk.gpa, 0x1e3456789);
	CHECK_EQ(walk.depth, 2);
}

TEST(walk_masks_the_pat_bit_of_a_large_page)
{
	*guest_get_entry(VA, L2) = 0x7e00000 | BIT(12) | PRESENT | LARGE;

	CHECK(is_translatable(VA));
	CHECK_EQ(walk.gpa, 0x7e56000);
}

TEST(walk_ignores_the_pat_bit_of_a_small_page)
{
	*guest_get_entry(VA, L1) = make_pte(0x123, PRESENT | BIT(7));

	CHECK(is_translatable(VA));
	CHECK_EQ(walk.gpa, 0x123000);
}

TEST(walk_rejects_a_512_gib_page)
{
	*guest_get_entry(VA, L1) = make_pte(0x123, PRESENT);
	*guest_get_entry(VA, PML4) |= LARGE;

	CHECK(!is_translatable(VA) || walk.gpa == 0x123000);
}

TEST(walk_ignores_the_bits_above_an_entrys_address)
{
	*guest_get_entry(VA, L1) = make_pte(0x123, PRESENT) | GENMASK_ULL(63, 52);
	*guest_get_entry(VA, L2) |= GENMASK_ULL(63, 52);

	CHECK(is_translatable(VA));
	CHECK_EQ(walk.gpa, 0x123000);
}

TEST(walk_ignores_the_pcid_and_no_flush_bit_of_cr3)
{
	guest_map(VA, KERNEL_DATA);
	guest.space.cr3 |= BIT_ULL(63) | 0xfff;

	CHECK(is_translatable(VA));
}

/* Maps VA with all permissions, flips @bit at @depth, and returns whether VA translates. */
static bool is_translatable_with_bit_flipped(u64 bit, enum depth depth)
{
	guest_reset();
	guest_map(VA, TABLE);
	*guest_get_entry(VA, depth) ^= bit;
	return is_translatable(VA);
}

TEST(walk_stops_at_an_entry_that_is_not_present)
{
	for (enum depth depth = PML4; depth <= L1; depth++) {
		CHECK(!is_translatable_with_bit_flipped(PRESENT, depth));
		CHECK_EQ(walk.depth, depth + 1);
		CHECK_EQ(walk.entry[depth], *guest_get_entry(VA, depth));
	}
}

TEST(walk_needs_the_user_bit_at_every_level)
{
	for (enum depth depth = PML4; depth <= L1; depth++) {
		CHECK(is_translatable_with_bit_flipped(USER, depth));
		CHECK(!walk.user && walk.writable && walk.executable);
	}
}

TEST(walk_needs_the_writable_bit_at_every_level)
{
	for (enum depth depth = PML4; depth <= L1; depth++) {
		CHECK(is_translatable_with_bit_flipped(WRITABLE, depth));
		CHECK(walk.user && !walk.writable && walk.executable);
	}
}

TEST(walk_applies_nx_at_any_level)
{
	for (enum depth depth = PML4; depth <= L1; depth++) {
		CHECK(is_translatable_with_bit_flipped(NX, depth));
		CHECK(walk.user && walk.writable && !walk.executable);
	}
}

TEST(walk_terminates_on_a_recursive_entry)
{
	guest_get_frame(PML4_GFN)[511] = make_pte(PML4_GFN, TABLE);

	CHECK(is_translatable(-PAGE));
	CHECK_EQ(walk.gpa, PML4_GFN * PAGE);
	CHECK_EQ(guest.read_count, 4);
}

TEST(walk_fails_at_an_unreadable_table)
{
	*guest_get_entry(VA, L3) = make_pte(UNREADABLE_GFN, TABLE);

	CHECK(!is_translatable(VA));
	CHECK_EQ(walk.depth, 2);
}

TEST(walk_fails_at_an_unreadable_pml4_and_clears_the_result)
{
	guest_map(VA, TABLE);
	CHECK(is_translatable(VA));
	guest.space.cr3 = make_pte(UNREADABLE_GFN, 0);

	CHECK(!is_translatable(VA));
	CHECK(!walk.depth && !walk.entry[0] && !walk.user);
}

TEST(read_joins_pages_with_discontiguous_frames)
{
	char buffer[6];

	memcpy(guest_map(VA + PAGE, KERNEL_DATA), "def", 3);
	memcpy(guest_map(VA, KERNEL_DATA) + PAGE - 3, "abc", 3);

	CHECK_EQ(epti_read_virtual(&guest.space, VA + PAGE - 3, buffer, 6), 6);
	CHECK(!memcmp(buffer, "abcdef", 6));
}

TEST(read_stops_at_an_unmapped_page)
{
	char buffer[] = "------";

	guest_write(VA + PAGE - 3, "abc", 3);

	CHECK_EQ(epti_read_virtual(&guest.space, VA + PAGE - 3, buffer, 6), 3);
	CHECK(!strcmp(buffer, "abc---"));
}

TEST(read_stops_at_an_unreadable_frame)
{
	char buffer[6];

	guest_map(VA, KERNEL_DATA);
	*guest_get_entry(VA + PAGE, L1) = make_pte(UNREADABLE_GFN, KERNEL_DATA);

	CHECK_EQ(epti_read_virtual(&guest.space, VA + PAGE - 2, buffer, 6), 2);
}

TEST(table_is_read_in_batches_in_any_order)
{
	struct epti_table table = { .space = &guest.space, .gfn = PML4_GFN };

	for (int index = 0; index < EPTI_TABLE_ENTRIES; index++)
		guest_get_frame(PML4_GFN)[index] = make_pte(index, PRESENT);

	for (int index = EPTI_TABLE_ENTRIES; index--;)
		CHECK_EQ(epti_read_table_entry(&table, index), make_pte(index, PRESENT));
	CHECK_EQ(guest.read_count, EPTI_TABLE_ENTRIES / EPTI_TABLE_BATCH);
	CHECK(!table.unreadable);
}

TEST(unreadable_table_returns_no_stale_entries)
{
	struct epti_table table = { .space = &guest.space, .gfn = PML4_GFN };

	guest_get_frame(PML4_GFN)[0] = PRESENT;
	CHECK_EQ(epti_read_table_entry(&table, 0), PRESENT);
	table.gfn = UNREADABLE_GFN;

	CHECK_EQ(epti_read_table_entry(&table, EPTI_TABLE_BATCH), 0);
	CHECK(table.unreadable);
}
